"""The requests of the Responses API. Tools and items have many types, and each has some of the fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvrelay_router import limits
from kvrelay_router.inputs import bodies
from kvrelay_router.inputs.bodies import ContentPart, JsonObject, Label

Json = dict[str, Any]


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    type: Label = ""  # the tools that an MCP server lists have none
    name: bodies.ToolName | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: "Tools | None" = None  # of a namespace
    execution: Label | None = None  # of tool_search
    environment: JsonObject | Label | None = None  # of shell; computer_use_preview has a word


Tools = Annotated[list[ResponsesTool], Meta(max_length=limits.MAX_TOOLS)]


class ToolChoice(Struct, omit_defaults=True):
    type: Label
    name: Label | None = None
    namespace: Label | None = None
    mode: Literal["auto", "required"] | None = None  # this and the next are of allowed_tools
    tools: "Annotated[list[ToolChoice], Meta(max_length=limits.MAX_TOOLS)] | None" = None


class Item(Struct, omit_defaults=True):
    type: Label | None = None
    id: str | None = None
    status: Label | None = None
    role: str | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None  # of reasoning
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None  # of a custom tool's call
    action: JsonObject | None = None  # of a shell call
    operation: JsonObject | None = None  # of an apply_patch call
    execution: Label | None = None
    output: str | list[JsonObject] | None = None
    tools: Tools | None = None  # that a search found, or that the client adds


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextSettings(Struct):
    format: TextFormat | None = None


class ReasoningSettings(Struct):
    effort: Label | None = None


class ResponsesBody(bodies.SamplingBody, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=limits.MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: Label | None = None
    store: bool | None = None
    background: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    tools: Tools | None = None
    tool_choice: bodies.ToolMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: bodies.Count | None = None  # of hosted tools, which are never called
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    top_logprobs: bodies.TopCount | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: JsonObject | None = None

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input or []

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())
