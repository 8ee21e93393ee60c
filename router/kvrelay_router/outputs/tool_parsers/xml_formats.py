"""Formats in which each argument is written between tags. Each reads a call with JSON arguments too."""

import re
from collections.abc import Sequence
from typing import ClassVar

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.format import TOOL_NAME, CallLayout, TagLayout
from kvrelay_router.outputs.tool_parsers.json_formats import HermesToolParser
from kvrelay_router.outputs.tool_parsers.tagged import ArgumentKey, TaggedToolParser

_UP_TO_BRACKET = re.compile(r"[^<>\n]*")
_UP_TO_QUOTE = re.compile(r'[^"<\n]*')
_UP_TO_TAG = re.compile(r"[^<]*")
_OPENER, _CLOSER = HermesToolParser.markers


class QwenXmlToolParser(TaggedToolParser):
    """<tool_call><function=f><parameter=key>value</parameter></function></tool_call>"""

    opener = _OPENER
    opener_parts = (opener,)
    markers = HermesToolParser.markers
    layout = HermesToolParser.layout
    call_start = name_start = "<function="
    needs_opener = False  # Qwen3-Coder often leaves it out
    closers = ("</function>", _CLOSER)
    key_start = "<parameter="
    key_lookalikes = ("<parameter",)
    value_end = "</parameter>"
    pads_values = True
    tags = TagLayout(
        before_name=["\n<function="],
        after_name=[">\n"],
        before_key=["<parameter="],
        before_text=[">\n"],
        before_json=[">\n"],
        value_closer=["</parameter>"],
        after_value=["\n"],
        after_arguments=["</function>\n", _CLOSER],
        value_padding="\n",
    )

    def read_name(self) -> Reading[str | None]:
        stream = self.stream
        if not (yield from stream.literal(self.name_start)):
            return None
        name = yield from stream.read_run(_UP_TO_BRACKET)
        return name.strip(" \"'") if (yield from stream.literal(">")) else None

    def read_key(self) -> Reading[ArgumentKey | None]:
        stream = self.stream
        name = (yield from stream.read_run(_UP_TO_BRACKET)).strip(" \"'")
        is_ended = (yield from stream.literal(">")) or (
            self.declares(name) and (yield from stream.peek("\n"))
        )
        return ArgumentKey(name) if name and is_ended else None


def _glm_tags(gap: str) -> TagLayout:
    before_value = ["</arg_key>", gap, "<arg_value>"]
    return TagLayout([], [gap], ["<arg_key>"], before_value, before_value, ["</arg_value>"], [gap], [_CLOSER])


class Glm45ToolParser(TaggedToolParser):
    """<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>, on several lines."""

    opener = name_start = _OPENER
    opener_parts = (opener,)
    markers = (_OPENER, _CLOSER, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    layout = HermesToolParser.layout
    closers = (_CLOSER,)
    key_start = "<arg_key>"
    key_lookalikes = ("<arg_",)
    value_end = "</arg_value>"
    tags: ClassVar[TagLayout] = _glm_tags("\n")

    def read_name(self) -> Reading[str | None]:
        return self.stream.read_run(TOOL_NAME)

    def read_key(self) -> Reading[ArgumentKey | None]:
        stream = self.stream
        name = (yield from stream.read_run(_UP_TO_TAG)).strip()
        is_closed = yield from stream.literal("</arg_key>")
        end = stream.offset
        if (yield from stream.accept("<arg_value>")):
            return ArgumentKey(name) if name and (is_closed or self.declares(name)) else None
        if (yield from stream.ends_inside("<arg_value>")):
            stream.take()
            return None
        stream.seek(end)
        yield from stream.literal(self.gap)
        return ArgumentKey(name) if is_closed and self.declares(name) else None


class Glm47ToolParser(Glm45ToolParser):
    """The same on one line."""

    gap = ""
    tags = _glm_tags("")


_DSML = "\uff5cDSML\uff5c"  # one token, which begins the name of each tag


class _InvokeToolParser(TaggedToolParser):
    """<BLOCK><invoke name="f"><parameter name="key">value</parameter></invoke></BLOCK>

    A subclass gives the parts of its BLOCK's tags, and those that come before the name of each other tag.
    With `is_typed`, a parameter's tag also says whether its value is a string.
    """

    needs_opener = False

    def __init_subclass__(cls, block: Sequence[Sequence[str]], prefix: Sequence[str], is_typed: bool) -> None:
        super().__init_subclass__()
        cls.opener_parts, block_end = block
        invoke, invoke_end = ["<", *prefix, 'invoke name="'], ["</", *prefix, "invoke>"]
        key, value_end = ["<", *prefix, 'parameter name="'], ["</", *prefix, "parameter>"]
        cls.opener = "".join(cls.opener_parts)
        cls.call_start = cls.name_start = "".join(invoke)
        cls.closers = ("".join(invoke_end), "".join(block_end))
        cls.key_start, cls.value_end = "".join(key), "".join(value_end)
        cls.key_lookalikes = (f"<{''.join(prefix)}parameter", "<parameter")
        cls.layout = CallLayout(invoke, ['">\n'], ["\n", *invoke_end, "\n"], [], block_end, ["\n"])
        cls.tags = TagLayout(
            before_name=invoke,
            after_name=['">\n'],
            before_key=key,
            before_text=['" string="true">' if is_typed else '">'],
            before_json=['" string="false">' if is_typed else '">'],
            value_closer=value_end,
            after_value=["\n"],
            after_arguments=[*invoke_end, "\n"],
        )

    def read_name(self) -> Reading[str | None]:
        stream = self.stream
        if not (yield from stream.literal(self.name_start)):
            return None
        name = yield from stream.read_run(_UP_TO_QUOTE)
        return name if (yield from stream.literal('">')) else None

    def read_key(self) -> Reading[ArgumentKey | None]:
        stream = self.stream
        name = yield from stream.read_run(_UP_TO_QUOTE)
        attributes = yield from stream.read_run(_UP_TO_BRACKET)
        if not (name and attributes.startswith('"') and (yield from stream.literal(">"))):
            return None
        if '"true"' in attributes:
            return ArgumentKey(name, frozenset({"string"}))
        return ArgumentKey(name, frozenset() if '"false"' in attributes else None)


def _dsml_block(name: str) -> list[list[str]]:
    return [[bracket, _DSML, f"{name}>"] for bracket in ("<", "</")]


class DeepSeekV32ToolParser(
    _InvokeToolParser, block=_dsml_block("function_calls"), prefix=[_DSML], is_typed=True
):
    markers = (_DSML,)


class DeepSeekV4ToolParser(_InvokeToolParser, block=_dsml_block("tool_calls"), prefix=[_DSML], is_typed=True):
    markers = (_DSML,)
    reserves_markers = True


class DeepSeekV41ToolParser(
    _InvokeToolParser, block=_dsml_block(" calls"), prefix=[_DSML, " "], is_typed=True
):
    markers = (_DSML,)
    reserves_markers = True


_MINIMAX = ("<minimax:tool_call>", "</minimax:tool_call>")


class MiniMaxM2ToolParser(_InvokeToolParser, block=[_MINIMAX[:1], _MINIMAX[1:]], prefix=[], is_typed=False):
    markers = _MINIMAX
    reserves_markers = True
