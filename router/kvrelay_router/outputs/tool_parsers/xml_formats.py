"""Formats in which each argument is written between tags. Each reads a call with JSON arguments too."""

import re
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


class DeepSeekV32ToolParser(TaggedToolParser):
    """<function_calls><invoke name="f"><parameter name="key" string="true">value</parameter></invoke>..."""

    opener = f"<{_DSML}function_calls>"
    opener_parts = ("<", _DSML, "function_calls>")
    markers = (_DSML,)
    call_start = name_start = f'<{_DSML}invoke name="'
    needs_opener = False
    closers = (f"</{_DSML}invoke>", f"</{_DSML}function_calls>")
    key_start = f'<{_DSML}parameter name="'
    key_lookalikes = (f"<{_DSML}parameter", "<parameter")
    value_end = f"</{_DSML}parameter>"
    layout = CallLayout(
        before_name=["<", _DSML, 'invoke name="'],
        after_name=['">\n'],
        after_arguments=["\n</", _DSML, "invoke>\n"],
        between_calls=[],
        after_calls=["</", _DSML, "function_calls>"],
        before_calls=["\n"],
    )
    tags = TagLayout(
        before_name=layout.before_name,
        after_name=layout.after_name,
        before_key=["<", _DSML, 'parameter name="'],
        before_text=['" string="true">'],
        before_json=['" string="false">'],
        value_closer=["</", _DSML, "parameter>"],
        after_value=["\n"],
        after_arguments=["</", _DSML, "invoke>\n"],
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
