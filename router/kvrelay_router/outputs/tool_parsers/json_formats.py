"""Formats in which a call's arguments are a JSON object."""

from typing import ClassVar

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.format import CallLayout, CallReader, ToolFormat


class Hermes(ToolFormat):
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call>"""

    opener = "<tool_call>"
    closer = "</tool_call>"
    markers: ClassVar[tuple[str, ...]] = (opener, closer)
    layout = CallLayout(['\n{"name": "'], ['", "arguments": '], ["}\n", closer], ["\n", opener])

    def read_calls(self, reader: CallReader) -> Reading[None]:
        if (yield from reader.read_json_call()):
            yield from reader.stream.read_until(self.closer)


class Llama3(ToolFormat):
    """{"name": "f", "parameters": {...}} as the whole answer, perhaps after <|python_tag|>."""

    opener = ""
    markers = ()
    layout = CallLayout(['{"name": "'], ['", "parameters": '], ["}"], ["; "])

    def read_answer(self, reader: CallReader) -> Reading[None]:
        yield from self.read_calls(reader)
        yield from reader.stream.copy_until([], reader.out.text)

    def read_calls(self, reader: CallReader) -> Reading[None]:
        stream = reader.stream
        while True:
            stream.mark()
            yield from stream.accept("<|python_tag|>")
            # Nothing marks a call, so JSON that names no tool is an ordinary answer.
            is_call = yield from reader.read_json_call(known_only=True)
            read = stream.since_mark()
            if not is_call:
                reader.out.text(read)
                return
            yield from stream.accept(";")
            yield from stream.space()


class Mistral(ToolFormat):
    """[TOOL_CALLS][{"name": "f", "arguments": {...}}], or in newer models [TOOL_CALLS]f[ARGS]{...}"""

    opener = "[TOOL_CALLS]"
    markers = (opener, "[ARGS]", "[CALL_ID]")
    layout = CallLayout(['{"name": "'], ['", "arguments": '], ["}"], [", "], ["]"], before_calls=["["])

    def read_calls(self, reader: CallReader) -> Reading[None]:
        stream = reader.stream
        if (yield from stream.accept("[")):
            while (yield from reader.read_json_call()) and (yield from stream.accept(",")):
                pass
            yield from stream.accept("]")
            return
        head, marker = yield from stream.read_until("[ARGS]", "{")
        if marker == "{":
            stream.unread(marker)
        if marker and (name := head.partition("[CALL_ID]")[0].strip()):
            reader.begin_call(name)
            yield from reader.copy_arguments()


def _deepseek_marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = map(
    _deepseek_marker, ("tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep")
)


class DeepSeekV31(ToolFormat):
    """CALLS_BEGIN CALL_BEGIN f SEPARATOR {...} CALL_END CALLS_END. Reads V3's form too."""

    opener = _CALLS_BEGIN
    markers = (_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR)
    layout = CallLayout([_CALL_BEGIN], [_SEPARATOR], [_CALL_END], [], [_CALLS_END])

    def read_calls(self, reader: CallReader) -> Reading[None]:
        stream = reader.stream
        while (yield from stream.accept(_CALL_BEGIN)):
            name, marker = yield from stream.read_until(_SEPARATOR)
            yield from stream.space()
            if name == "function" and not (yield from stream.peek("{")):
                name, marker = yield from stream.read_until("```json")
            if not (marker and name.strip()):
                return
            reader.begin_call(name.strip())
            yield from reader.copy_arguments()
            yield from stream.read_until(_CALL_END)
        yield from stream.accept(_CALLS_END)


class DeepSeekV3(DeepSeekV31):
    """A call is: CALL_BEGIN function SEPARATOR f ```json {...} ``` CALL_END"""

    layout = CallLayout(
        [_CALL_BEGIN, "function", _SEPARATOR], ["\n```json\n"], ["\n```", _CALL_END], ["\n"], [_CALLS_END]
    )
