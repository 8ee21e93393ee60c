"""Formats in which a call's arguments are a JSON object."""

import re
from dataclasses import replace

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.format import CALL_NUMBER, TOOL_NAME, CallLayout, ToolParser


class HermesToolParser(ToolParser):
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call>"""

    opener = "<tool_call>"
    opener_parts = (opener,)
    closers = ("</tool_call>",)
    markers = (opener, *closers)
    layout = CallLayout(['\n{"name": "'], ['", "arguments": '], ["}\n", *closers], ["\n", opener])

    def read_call(self) -> Reading[bool]:
        return self.read_json_call()


class Llama3ToolParser(ToolParser):
    """{"name": "f", "parameters": {...}} as the whole answer, perhaps after <|python_tag|>."""

    opener = ""
    opener_parts = ()
    markers = ()
    layout = CallLayout(['{"name": "'], ['", "parameters": '], ["}"], ["; "])

    def read_call(self) -> Reading[bool]:
        yield from self.stream.accept("<|python_tag|>")
        return (yield from self.read_json_call())


class MistralToolParser(ToolParser):
    """[TOOL_CALLS][{"name": "f", "arguments": {...}}], or in newer models [TOOL_CALLS]f[ARGS]{...}"""

    opener = "[TOOL_CALLS]"
    opener_parts = (opener,)
    closers = ("]",)
    markers = (opener, "[ARGS]", "[CALL_ID]")
    layout = CallLayout(['{"name": "'], ['", "arguments": '], ["}"], [", "], ["]"], before_calls=["["])

    def read_call(self) -> Reading[bool]:
        stream = self.stream
        if (yield from stream.accept("[")) or (yield from stream.peek("{")):
            return (yield from self.read_json_call())
        if not self.begin_call((yield from stream.read_run(TOOL_NAME))):
            return False
        if (yield from stream.accept("[CALL_ID]")):
            yield from stream.read_run(TOOL_NAME)
        is_marked = (yield from stream.accept("[ARGS]")) or (yield from stream.peek("{"))
        return bool(is_marked) and (yield from self.read_json_arguments())


class GraniteToolParser(ToolParser):
    """<|tool_call|>[{"name": "f", "arguments": {...}}]. Granite 3.1 may write <tool_call> instead."""

    opener = "<|tool_call|>"
    opener_parts = (opener,)
    other_openers = ("<tool_call>",)
    closers = ("]",)
    markers = (opener, *other_openers)
    layout = MistralToolParser.layout

    def read_call(self) -> Reading[bool]:
        yield from self.stream.accept(*self.other_openers)
        yield from self.stream.accept("[")
        return (yield from self.read_json_call())


class NemotronToolParser(ToolParser):
    """<TOOLCALL>[{"name": "f", "arguments": {...}}]</TOOLCALL>, from before Nemotron 3."""

    opener = "<TOOLCALL>"
    opener_parts = (opener,)
    closers = ("]", "</TOOLCALL>")
    markers = (opener, closers[1])
    layout = replace(MistralToolParser.layout, after_calls=closers)

    def read_call(self) -> Reading[bool]:
        yield from self.stream.accept("[")
        return (yield from self.read_json_call())


class KimiK2ToolParser(ToolParser):
    """In a section: <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{...}<|tool_call_end|>"""

    opener = "<|tool_calls_section_begin|>"
    opener_parts = (opener,)
    call_start = "<|tool_call_begin|>"
    needs_opener = False
    arguments_start = "<|tool_call_argument_begin|>"
    closers = ("<|tool_call_end|>", "<|tool_calls_section_end|>")
    markers = (opener, call_start, arguments_start, *closers)
    reserves_markers = True
    layout = CallLayout(
        [call_start, "functions."], [":", CALL_NUMBER, arguments_start], closers[:1], [], closers[1:]
    )

    def read_call(self) -> Reading[bool]:
        stream = self.stream
        yield from stream.accept(self.call_start)
        yield from stream.space()
        call_id = yield from stream.read_run(TOOL_NAME)
        if not self.begin_call(re.sub(r"^functions\.|:\d+$", "", call_id)):
            return False
        is_marked = (yield from stream.accept(self.arguments_start)) or (yield from stream.peek("{"))
        return bool(is_marked) and (yield from self.read_json_arguments())


def _deepseek_marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = map(
    _deepseek_marker, ("tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep")
)


class DeepSeekV31ToolParser(ToolParser):
    """CALLS_BEGIN CALL_BEGIN f SEPARATOR {...} CALL_END CALLS_END. Reads V3's form too."""

    opener = _CALLS_BEGIN
    opener_parts = (opener,)
    call_start = _CALL_BEGIN
    needs_opener = False
    closers = (_CALL_END, _CALLS_END)
    markers = (_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR)
    layout = CallLayout([_CALL_BEGIN], [_SEPARATOR], [_CALL_END], [], [_CALLS_END])

    def read_call(self) -> Reading[bool]:
        stream = self.stream
        yield from stream.accept(_CALL_BEGIN)
        yield from stream.space()
        name = yield from stream.read_run(TOOL_NAME)
        if not (yield from stream.accept(_SEPARATOR)):
            return False
        yield from stream.space()
        if name == "function":
            name = (yield from stream.read_run(TOOL_NAME)) or name
        if not self.begin_call(name):
            return False
        is_fenced = yield from stream.accept("```json", "```")
        if not (yield from self.read_json_arguments()):
            return False
        if is_fenced and not (yield from stream.accept("```")) and (yield from stream.ends_inside("```")):
            stream.take()
        return True


class DeepSeekV3ToolParser(DeepSeekV31ToolParser):
    """A call is: CALL_BEGIN function SEPARATOR f ```json {...} ``` CALL_END"""

    layout = CallLayout(
        [_CALL_BEGIN, "function", _SEPARATOR], ["\n```json\n"], ["\n```", _CALL_END], ["\n"], [_CALLS_END]
    )
