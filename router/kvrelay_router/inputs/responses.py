"""OpenAI's Responses request, and the chat request that says the same."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvrelay_router import limits
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs import bodies
from kvrelay_router.inputs.bodies import ContentPart, JsonObject, Message


class InputItem(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: str | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


class FunctionTool(Struct):
    type: Literal["function"]
    name: bodies.ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class FunctionChoice(Struct):
    type: Literal["function"]
    name: str


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextSettings(Struct):
    format: TextFormat | None = None


class ReasoningSettings(Struct):
    effort: bodies.Label | None = None


class ResponsesBody(bodies.SamplingBody, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: bodies.ToolMode | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    top_logprobs: Literal[0] | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: JsonObject | None = None


def as_chat(body: ResponsesBody) -> bodies.ChatBody:
    if "message.output_text.logprobs" in (body.include or ()):
        message = "include asks for logprobs, which only /v1/chat/completions and /v1/completions give."
        raise RequestError(400, message, code="unsupported_parameter", param="include")
    shared: dict[str, Any] = {name: getattr(body, name) for name in bodies.SamplingBody.__struct_fields__}
    choice = body.tool_choice
    form = body.text.format if body.text and body.text.format else TextFormat("text")
    return bodies.ChatBody(
        **shared,
        messages=_messages(body),
        max_completion_tokens=body.max_output_tokens,
        tools=[
            bodies.Tool(function=bodies.Function(tool.name, tool.description, tool.parameters, tool.strict))
            for tool in body.tools or ()
        ],
        tool_choice=(
            bodies.NamedToolChoice(bodies.FunctionName(choice.name))
            if isinstance(choice, FunctionChoice)
            else choice
        ),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=bodies.ResponseFormat(form.type, bodies.JsonSchemaFormat(form.schema)),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _messages(body: ResponsesBody) -> list[Message]:
    messages = [Message("system", body.instructions)] if body.instructions else []
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input

    def assistant_turn() -> Message:
        """One turn's reasoning, text and calls are separate items here, and one message in a chat."""
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    for index, item in enumerate(items):
        if item.type == "function_call":
            function = bodies.FunctionCall(_required(item.name, index, "name"), item.arguments)
            turn = assistant_turn()
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(bodies.ToolCall(function, item.call_id))
        elif item.type == "function_call_output":
            messages.append(Message("tool", item.output, tool_call_id=item.call_id))
        elif item.type == "reasoning":
            parts = [ContentPart("text", item.content)] if isinstance(item.content, str) else item.content
            assistant_turn().reasoning = "".join(part.text or "" for part in parts or ())
        elif item.role == "assistant" and assistant_turn().content is None:
            messages[-1].content = item.content
        else:
            messages.append(Message(_required(item.role, index, "role"), item.content))
    return messages


def _required(value: str | None, index: int, name: str) -> str:
    if not value:
        raise RequestError(400, f"input[{index}].{name} is required.", param=f"input[{index}].{name}")
    return value
