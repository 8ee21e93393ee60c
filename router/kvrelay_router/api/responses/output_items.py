"""The items of a response's output. Each is added, grows and is done, with an event for each step."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw

from kvrelay_router.api.responses.bodies import Json
from kvrelay_router.api.responses.tools import CALL_TYPES, Callee
from kvrelay_router.outputs.message import is_whole_call
from kvrelay_router.structured_output.spec import INPUT_KEY

Events = Iterator[tuple[str, Json]]  # each one's type after "response.", and its own fields

_INPUT_START = re.compile(rf'\s*{{\s*"{INPUT_KEY}"\s*:\s*"')
_INPUT_START_CHARS = 64
# Whole characters of a JSON string. The two halves of a surrogate pair are one.
_WHOLE_CHARACTERS = re.compile(r'(?i:[^"\\]+|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+')


class OutputItem(ABC):
    prefix: str  # of its id

    def __init__(self, suffix: str) -> None:
        self.id = f"{self.prefix}_{suffix}"
        self.status = "in_progress"
        self._parts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def open(self) -> Events:
        yield from ()

    @abstractmethod
    def grow(self, text: str, logprobs: Sequence[Raw]) -> Events: ...

    @abstractmethod
    def close(self, status: str) -> Events: ...

    @abstractmethod
    def as_json(self) -> Json: ...


class ReasoningItem(OutputItem):
    prefix = "rs"

    def open(self) -> Events:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def grow(self, text: str, logprobs: Sequence[Raw]) -> Events:
        self._parts.append(text)
        yield "reasoning_text.delta", {"content_index": 0, "delta": text}

    def close(self, status: str) -> Events:
        self.status = status
        yield "reasoning_text.done", {"content_index": 0, "text": self.text}
        yield "content_part.done", {"content_index": 0, "part": self._part()}

    def as_json(self) -> Json:
        content = [self._part()] if self._parts else []
        return {"type": "reasoning", "id": self.id, "status": self.status, "summary": [], "content": content}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}


class TextItem(OutputItem):
    prefix = "msg"

    def __init__(self, suffix: str) -> None:
        super().__init__(suffix)
        self._logprobs: list[Raw] = []

    def open(self) -> Events:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def grow(self, text: str, logprobs: Sequence[Raw]) -> Events:
        self._parts.append(text)
        self._logprobs += logprobs
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def close(self, status: str) -> Events:
        self.status = status
        yield "output_text.done", {"content_index": 0, "text": self.text, "logprobs": self._logprobs}
        yield "content_part.done", {"content_index": 0, "part": self._part()}

    def as_json(self) -> Json:
        content = [self._part()] if self._parts or self.status != "in_progress" else []
        return {
            "type": "message",
            "id": self.id,
            "status": self.status,
            "role": "assistant",
            "content": content,
        }

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": self._logprobs}


class CallItem(OutputItem):
    """A call of a built-in tool, whose arguments are an object and so are not streamed."""

    prefix = "call"

    def __init__(self, suffix: str, callee: Callee, call_id: str) -> None:
        super().__init__(suffix)
        self._callee = callee
        self._call_id = call_id

    def grow(self, text: str, logprobs: Sequence[Raw]) -> Events:
        self._parts.append(text)
        yield from ()

    def close(self, status: str) -> Events:
        self.status = "completed" if is_whole_call(self.text) else "incomplete"
        yield from ()

    def as_json(self) -> Json:
        callee = self._callee
        kind, field = next((kind, field) for kind, (tool, field) in CALL_TYPES.items() if tool == callee.type)
        item = {"type": kind, "id": self.id, "status": self.status, "call_id": self._call_id}
        if callee.type in ("function", "custom"):
            item |= {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        elif callee.type == "tool_search":
            item["execution"] = "client"
        return item | {field: self._payload()}

    def _payload(self) -> Any:
        return self._arguments() if self.status == "completed" else {}

    def _arguments(self) -> Json:
        # Half of a surrogate pair can be spelt in JSON, but not in UTF-8.
        return json.loads(_well_formed(json.dumps(json.loads(self.text), ensure_ascii=False)))


class FunctionCallItem(CallItem):
    prefix = "fc"

    def grow(self, text: str, logprobs: Sequence[Raw]) -> Events:
        self._parts.append(text)
        yield "function_call_arguments.delta", {"delta": text}

    def close(self, status: str) -> Events:
        yield from super().close(status)
        yield "function_call_arguments.done", {"name": self._callee.name, "arguments": self.text}

    def _payload(self) -> str:
        return self.text


class CustomCallItem(CallItem):
    """The model writes {"input": "..."}, and the client gets the string."""

    prefix = "ctc"

    def __init__(self, suffix: str, callee: Callee, call_id: str) -> None:
        super().__init__(suffix, callee, call_id)
        self._input: list[str] = []
        self._unread: str | None = ""  # of the arguments; None once the rest is of no interest
        self._is_in_string = False

    def grow(self, text: str, logprobs: Sequence[Raw]) -> Events:
        self._parts.append(text)
        if self._unread is None:
            return
        unread = self._unread + text
        if not self._is_in_string:
            if not (start := _INPUT_START.match(unread)):
                self._unread = unread if len(unread) < _INPUT_START_CHARS else None
                return
            self._is_in_string, unread = True, unread[start.end() :]
        whole = _WHOLE_CHARACTERS.match(unread)
        assert whole is not None
        rest = unread[whole.end() :]
        self._unread = None if rest.startswith('"') or len(rest) > len(r"\ud83d\ude00") else rest
        yield from self._send(_well_formed(json.loads(f'"{whole[0]}"')))

    def close(self, status: str) -> Events:
        yield from super().close(status)
        if self.status == "completed":
            arguments, sent = self._arguments(), self._payload()
            # Without a grammar, a model may give its one argument another name.
            value = arguments.get(INPUT_KEY, next(iter(arguments.values())) if len(arguments) == 1 else None)
            text = value if isinstance(value, str) else self.text
            yield from self._send(text.removeprefix(sent) if text.startswith(sent) else "")
            self._input = [text]
        yield "custom_tool_call_input.done", {"input": self._payload()}

    def _send(self, text: str) -> Events:
        if text:
            self._input.append(text)
            yield "custom_tool_call_input.delta", {"delta": text}

    def _payload(self) -> str:
        return "".join(self._input)


def call_item(suffix: str, callee: Callee, call_id: str) -> CallItem:
    return {"function": FunctionCallItem, "custom": CustomCallItem}.get(callee.type, CallItem)(
        suffix, callee, call_id
    )


def _well_formed(text: str) -> str:
    return text.encode(errors="replace").decode()
