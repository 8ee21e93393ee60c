"""The tools that a Messages request offers the model at the end of its conversation."""

from collections.abc import Iterator, Sequence

from msgspec.json import encode

from kvrelay_router import limits
from kvrelay_router.api.messages import bodies
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs import bodies as chat
from kvrelay_router.inputs.decoding import check_nesting

# Tools that the client runs, but whose schemas only Anthropic's models know.
_SCHEMALESS = ("bash_", "browser_", "computer_", "memory_", "text_editor_")
_MODES: dict[str, chat.ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


def offered_tools(
    declared: Sequence[bodies.ToolDefinition], messages: Sequence[bodies.InputMessage]
) -> list[chat.Tool]:
    """A deferred tool is offered once the conversation has referred to it."""
    known = {tool.name: tool for index, tool in enumerate(declared) if _is_callable(tool, f"tools[{index}]")}
    # Anthropic's own search is not run here, so it could never load one.
    loads_all = any((tool.type or "").startswith("tool_search_") for tool in declared)
    offered = {name for name, tool in known.items() if loads_all or not tool.defer_loading}
    for place, block in _blocks(messages):
        match block:
            case bodies.ToolAdditionBlock(tool=bodies.ToolChange(definition=bodies.ToolDefinition() as tool)):
                check_nesting([tool.input_schema, tool.input_examples], f"{place}.tool.definition")
                if _is_callable(tool, f"{place}.tool.definition"):
                    known[tool.name] = tool
                    offered.add(tool.name)
            case bodies.ToolAdditionBlock():
                offered.add(block.tool.name)
            case bodies.ToolRemovalBlock():
                offered.discard(block.tool.name)
            case bodies.ToolResultBlock(content=list() as parts):
                offered.update(
                    part.tool_name for part in parts if isinstance(part, bodies.ToolReferenceBlock)
                )
    if len(known) > limits.MAX_TOOLS:
        message = f"tools and messages define more than {limits.MAX_TOOLS} tools. Offer fewer."
        raise RequestError(400, message, code="invalid_value", param="tools")
    return [
        chat.Tool(function=chat.Function(name, _description(tool), tool.input_schema, tool.strict))
        for name, tool in known.items()
        if name and name in offered
    ]


def tool_choice(
    choice: bodies.ToolUseChoice, declared: Sequence[bodies.ToolDefinition]
) -> chat.ToolMode | chat.NamedToolChoice:
    if choice.type != "tool":
        return _MODES[choice.type]
    if not choice.name:
        name = "tool_choice.name"
        raise RequestError(400, f"{name} is required.", code="missing_required_parameter", param=name)
    if any(tool.name == choice.name and tool.input_schema is None and _is_hosted(tool) for tool in declared):
        message = f"tool_choice asks for {choice.name}, which this server cannot run. Choose another tool."
        raise RequestError(400, message, code="unsupported_parameter", param="tool_choice")
    return chat.NamedToolChoice(chat.FunctionName(choice.name))


def _description(tool: bodies.ToolDefinition) -> str | None:
    if not tool.input_examples:
        return tool.description
    examples = "\n".join(encode(example).decode() for example in tool.input_examples)
    return f"{tool.description or ''}\n\nExamples of its input:\n{examples}".lstrip()


def _blocks(messages: Sequence[bodies.InputMessage]) -> Iterator[tuple[str, bodies.Block]]:
    for number, message in enumerate(messages):
        for index, block in enumerate(message.content if isinstance(message.content, list) else ()):
            yield f"messages[{number}].content[{index}]", block


def _is_callable(tool: bodies.ToolDefinition, place: str) -> bool:
    """False for a hosted tool, since an offer fails no request."""
    if tool.name and tool.input_schema is not None:
        return True
    if not _is_hosted(tool):
        message = f"{place} needs a name and an input_schema. This model knows no tool by its type."
        raise RequestError(400, message, code="missing_required_parameter", param=place)
    return False


def _is_hosted(tool: bodies.ToolDefinition) -> bool:
    """Whether only Anthropic's servers run it, as they do web_search."""
    return tool.type is not None and not tool.type.startswith(("custom", *_SCHEMALESS))
