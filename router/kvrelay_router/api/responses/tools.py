"""The kinds of tool that a client runs, as the plain functions that are all that a model knows."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from kvrelay_router import limits
from kvrelay_router.api.responses.bodies import Json, ResponsesTool, ToolChoice
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs import bodies
from kvrelay_router.inputs.bodies import Function
from kvrelay_router.structured_output.spec import INPUT_KEY, InputGrammar


def _object(properties: Json, *required: str) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


_STRING = {"type": "string"}
_STRINGS = {"type": "array", "items": _STRING}
_OPERATION = {"enum": ["create_file", "update_file", "delete_file"]}
_INPUT = _object({INPUT_KEY: _STRING}, INPUT_KEY)
# Tools whose descriptions OpenAI's models know by heart. Each has its own types of item.
_BUILT_IN = {
    "apply_patch": Function(
        "apply_patch",
        "Creates, updates or deletes one file. To create one, diff has each of its lines after a '+'. To "
        "update one, diff has hunks: a line '@@', then lines that begin with ' ' (context), '-' or '+'.",
        _object({"type": _OPERATION, "path": _STRING, "diff": _STRING}, "type", "path"),
        strict=True,
    ),
    "shell": Function(
        "shell",
        "Runs shell commands, and gives the output of each.",
        _object({"commands": _STRINGS, "timeout_ms": {"type": "integer"}}, "commands"),
        strict=True,
    ),
    "tool_search": Function("tool_search", "Finds more tools.", _object({"query": _STRING}, "query")),
}
# By a call's type, its tool's type and the field that holds what the model wrote.
CALL_TYPES = {
    "function_call": ("function", "arguments"),
    "custom_tool_call": ("custom", "input"),
    "apply_patch_call": ("apply_patch", "operation"),
    "shell_call": ("shell", "action"),
    "tool_search_call": ("tool_search", "arguments"),
}


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool, as its client names it."""

    type: str
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class Toolset:
    """A request's tools, by the names that the model sees. Hosted tools are left out."""

    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}
        self.functions: dict[str, Function] = {}
        self.grammars: dict[str, InputGrammar] = {}

    def add(
        self, tools: Iterable[ResponsesTool], place: str, namespace: ResponsesTool | None = None
    ) -> list[str]:
        """The names of their functions. A tool that is added again replaces the first."""
        names = []
        for index, tool in enumerate(tools):
            here = f"{place}[{index}]"
            if is_hosted(tool):
                continue
            if tool.type == "namespace" and namespace is None:
                _name(tool, here)
                members = self.add(tool.tools or (), f"{here}.tools", tool)
                if members and tool.description:
                    first = self.functions[members[0]]
                    about = f"{first.description or ''}\n\nAbout all of {tool.name}.*: {tool.description}"
                    self.functions[first.name] = replace(first, description=about.lstrip())
                names += members
            else:
                names.append(self._add(tool, here, namespace.name if namespace else None))
        return names

    def choose(
        self, choice: bodies.ToolMode | ToolChoice | None
    ) -> tuple[bodies.ToolMode | bodies.NamedToolChoice | None, frozenset[str] | None]:
        """A chat's tool_choice, and the functions that may be called if not all may."""
        if not isinstance(choice, ToolChoice):
            return choice, None
        if choice.type == "allowed_tools":
            if choice.tools is None:
                raise RequestError(400, "tool_choice.tools is required.", param="tool_choice.tools")
            return choice.mode, frozenset(name for each in choice.tools for name in self._chosen(each))
        if not (names := self._chosen(choice)):
            message = (
                f"tool_choice asks for {choice.type}, which this server cannot run. Choose another tool."
            )
            raise RequestError(400, message, code="unsupported_parameter", param="tool_choice")
        if len(names) > 1:
            return "required", frozenset(names)
        return bodies.NamedToolChoice(bodies.FunctionName(names[0])), None

    def _chosen(self, choice: ToolChoice) -> list[str]:
        """Nothing, for a hosted tool."""
        if choice.type not in ("function", "custom", "namespace"):
            return [name for name, callee in self.callees.items() if callee.type == choice.type]
        wanted = Callee(choice.type, choice.name or "", choice.namespace).function_name
        if choice.type != "namespace" and wanted in self.callees:
            return [wanted]
        names = [
            name
            for name, callee in self.callees.items()
            if wanted == (callee.namespace if choice.type == "namespace" else callee.name)
        ]
        if not names:
            raise RequestError(
                400, f"tool_choice names {wanted!r}, which is not in tools.", param="tool_choice"
            )
        return names

    def _add(self, tool: ResponsesTool, place: str, namespace: str | None) -> str:
        if tool.type not in ("function", "custom", *_BUILT_IN):
            message = f"{place}.type is {tool.type!r}. Use function or custom, or a namespace of those."
            raise RequestError(400, message, code="invalid_value", param=f"{place}.type")
        callee = Callee(tool.type, tool.type if tool.type in _BUILT_IN else _name(tool, place), namespace)
        name = callee.function_name
        if self.callees.setdefault(name, callee) != callee:
            message = f"{place} and another tool are both named {name!r}. Rename one."
            raise RequestError(400, message, code="invalid_value", param=place)
        if len(self.callees) > limits.MAX_TOOLS:
            raise RequestError(400, f"There are over {limits.MAX_TOOLS} tools. Offer fewer.", param=place)
        function = Function(name, tool.description, tool.parameters, tool.strict)
        self.grammars.pop(name, None)
        if usual := _BUILT_IN.get(tool.type):
            description, parameters = (
                tool.description or usual.description,
                tool.parameters or usual.parameters,
            )
            function = Function(name, description, parameters, usual.strict)
        elif tool.type == "custom":
            about = f"The tool's whole input goes in the string `{INPUT_KEY}`."
            if tool.format and tool.format.type == "grammar":
                if not (tool.format.syntax and tool.format.definition):
                    message = f"{place}.format needs a syntax and a definition."
                    raise RequestError(400, message, param=f"{place}.format")
                self.grammars[name] = InputGrammar(tool.format.syntax, tool.format.definition)
                about += f" It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
            function = Function(name, f"{tool.description or ''}\n\n{about}".lstrip(), _INPUT)
        self.functions[name] = function
        return name


def is_hosted(tool: ResponsesTool) -> bool:
    """Whether the server is meant to run it. OpenAI keeps adding such types, and none has a name."""
    if tool.type == "shell":
        place = tool.environment.get("type") if isinstance(tool.environment, dict) else tool.environment
        return place not in (None, "local")
    if tool.type == "tool_search":
        return tool.execution != "client"
    return tool.name is None and tool.type not in ("", "function", "custom", "namespace", "apply_patch")


def _name(tool: ResponsesTool, place: str) -> str:
    if tool.name is None:
        message = f"{place}.name is required. Unlike a chat's tool, this one has no `function` around it."
        raise RequestError(400, message, code="missing_required_parameter", param=f"{place}.name")
    return tool.name
