"""OpenAI's Responses API. A reply is a list of items, each of which is added, grows and is done."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.json import encode

from kvrelay_router import limits
from kvrelay_router.api.delivery import generate
from kvrelay_router.api.protocol import Encoder
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.errors import RequestError
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs import bodies
from kvrelay_router.inputs.bodies import ChatBody, ContentPart, JsonObject, Message
from kvrelay_router.inputs.decoding import decode_body
from kvrelay_router.outputs.message import EventKind, MessageBuilder, ParserEvent, is_whole_call
from kvrelay_router.outputs.output_processor import Delta
from kvrelay_router.reply import Reply
from kvrelay_router.served_model import ServedModel

Json = dict[str, Any]

_ID_PREFIXES = {EventKind.TEXT: "msg", EventKind.REASONING: "rs", EventKind.ARGUMENTS: "fc"}
_TEXT_EVENTS = {
    EventKind.TEXT: "response.output_text",
    EventKind.REASONING: "response.reasoning_text",
    EventKind.ARGUMENTS: "response.function_call_arguments",
}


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


async def respond(request: web.Request, gateway: Gateway) -> web.StreamResponse:
    """Answer in the shape of OpenAI's Responses API. Nothing is stored."""
    body: ResponsesBody

    def read(raw: bytes) -> ChatBody:
        nonlocal body
        body = decode_body(raw, ResponsesBody)
        return _as_chat(body)

    return await generate(
        request, gateway, "resp_", read, lambda reply, model: ResponseEncoder(reply, model, body)
    )


ROUTES = (HttpRoute("POST", "/v1/responses", respond, ResponsesBody, Json),)


def _as_chat(body: ResponsesBody) -> ChatBody:
    if "message.output_text.logprobs" in (body.include or ()):
        message = "include asks for logprobs, which only /v1/chat/completions and /v1/completions give."
        raise RequestError(400, message, code="unsupported_parameter", param="include")
    shared: dict[str, Any] = {name: getattr(body, name) for name in bodies.SamplingBody.__struct_fields__}
    choice = body.tool_choice
    form = body.text.format if body.text and body.text.format else TextFormat("text")
    return ChatBody(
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


@dataclass(slots=True)
class _Item:
    kind: EventKind
    id: str
    call: Json  # a function call's id and name
    parts: list[str] = field(default_factory=list)
    status: str = "in_progress"

    def content(self) -> Json:
        if self.kind is EventKind.REASONING:
            return {"type": "reasoning_text", "text": "".join(self.parts)}
        return {"type": "output_text", "text": "".join(self.parts), "annotations": [], "logprobs": []}

    def as_json(self) -> Json:
        common = {"id": self.id, "status": self.status}
        if self.kind is EventKind.ARGUMENTS:
            return {"type": "function_call", **common, **self.call, "arguments": "".join(self.parts)}
        content = [self.content()] if self.parts or self.status != "in_progress" else []
        if self.kind is EventKind.REASONING:
            return {"type": "reasoning", **common, "summary": [], "content": content}
        return {"type": "message", **common, "role": "assistant", "content": content}


class ResponseEncoder(Encoder):
    def __init__(self, reply: Reply, model: ServedModel, body: ResponsesBody) -> None:
        super().__init__(reply, model)
        self._body = body
        self._message = MessageBuilder(reply.job.id, 0)
        self._items: list[_Item] = []
        self._status = "in_progress"
        self._numbers = itertools.count()
        self._unsent: list[Json] = []
        self._emit("response.created", response=self._response())
        self._emit("response.in_progress", response=self._response())

    def events(self, delta: Delta) -> bytes:
        self._apply(delta)
        return self._flush()

    def last_events(self) -> bytes:
        self._emit(f"response.{self._status}", response=self._response())
        return self._flush()

    def error_events(self, error: RequestError) -> bytes:
        self._status = "failed"
        failure = {"code": "server_error", "message": error.message}
        self._emit("response.failed", response=self._response() | {"error": failure})
        return self._flush()

    def whole(self, choices: Sequence[Delta]) -> Json:
        self._apply(choices[0])
        return self._response()

    def _apply(self, delta: Delta) -> None:
        for event in delta.all_events():
            kind = EventKind.ARGUMENTS if event.kind is EventKind.CALL else event.kind
            if event.kind is EventKind.CALL or not self._items or self._items[-1].kind is not kind:
                self._close_item("completed")
                self._open_item(kind, event)
            if event.kind is not EventKind.CALL:
                self._items[-1].parts.append(event.text)
                self._emit_text("delta", delta=event.text)
        if delta.finish:
            self._status = "incomplete" if delta.finish == "length" else "completed"
            if not self._items:
                self._open_item(EventKind.TEXT, ParserEvent(EventKind.TEXT, ""))
            self._close_item(self._status)

    def _open_item(self, kind: EventKind, event: ParserEvent) -> None:
        calls = self._message.gather([event]).calls
        call = {"call_id": calls[0].id, "name": calls[0].name} if calls else {}
        item_id = f"{_ID_PREFIXES[kind]}_{self._reply.job.id.removeprefix('resp_')}_{len(self._items)}"
        self._items.append(item := _Item(kind, item_id, call))
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=item.as_json())
        if kind is not EventKind.ARGUMENTS:
            self._emit("response.content_part.added", **self._place(), part=item.content())

    def _close_item(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        if item.kind is EventKind.ARGUMENTS:
            item.status = "completed" if is_whole_call("".join(item.parts)) else "incomplete"
            self._emit_text("done", name=item.call["name"], arguments="".join(item.parts))
        else:
            self._emit_text("done", text="".join(item.parts))
            self._emit("response.content_part.done", **self._place(), part=item.content())
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item.as_json())

    def _place(self) -> Json:
        item = self._items[-1]
        place = {"item_id": item.id, "output_index": len(self._items) - 1}
        return place if item.kind is EventKind.ARGUMENTS else place | {"content_index": 0}

    def _emit_text(self, stage: str, **fields: Any) -> None:
        kind = self._items[-1].kind
        extra: Json = {"logprobs": []} if kind is EventKind.TEXT else {}
        self._emit(f"{_TEXT_EVENTS[kind]}.{stage}", **self._place(), **fields, **extra)

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._body.stream:
            self._unsent.append({"type": name, "sequence_number": next(self._numbers), **fields})

    def _flush(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events)

    def _response(self) -> Json:
        body, params = self._body, self._reply.job.requests[0].params
        return {
            "id": self._reply.job.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model.name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.as_json() for item in self._items],
            "usage": None if self._status == "in_progress" else self._usage(),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": None,
            "store": False,
            "temperature": params.temperature,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": params.top_p,
            "truncation": "disabled",
        }

    def _usage(self) -> Json:
        usage = self._reply.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
