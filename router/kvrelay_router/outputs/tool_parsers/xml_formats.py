"""Formats in which each argument is written between tags. Each reads a call with JSON arguments too."""

from collections.abc import Sequence
from typing import ClassVar

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.arguments import Arguments
from kvrelay_router.outputs.tool_parsers.format import CallLayout, CallReader, TagLayout, ToolFormat
from kvrelay_router.outputs.tool_parsers.json_formats import Hermes


class QwenXml(Hermes):
    """<tool_call><function=f><parameter=key>value</parameter></function></tool_call>"""

    tags = TagLayout(
        before_name=["\n<function="],
        after_name=[">\n"],
        before_key=["<parameter="],
        before_text=[">\n"],
        before_json=[">\n"],
        value_closer=["</parameter>"],
        after_value=["\n"],
        after_arguments=["</function>\n", Hermes.closer],
        value_padding="\n",
    )

    def openers(self, reader: CallReader) -> Sequence[str]:
        """Qwen3-Coder often leaves out <tool_call>."""
        return [self.opener] if reader.is_constrained else [self.opener, "<function="]

    def read_calls(self, reader: CallReader) -> Reading[None]:
        if (yield from reader.stream.accept("<function=")):
            name, marker = yield from reader.stream.read_until(">")
            if marker and name.strip():
                yield from self._read_arguments(reader, name.strip())
        else:
            yield from super().read_calls(reader)

    def read_unopened_call(self, reader: CallReader) -> Reading[None]:
        name, marker = yield from reader.stream.read_until(">", "\n")
        if marker == ">" and name in reader.tools:
            yield from self._read_arguments(reader, name)

    def _read_arguments(self, reader: CallReader, name: str) -> Reading[None]:
        stream, arguments = reader.stream, Arguments(reader, name)
        while (yield from stream.accept("<parameter=")):
            key, _ = yield from stream.read_until(">")
            # The template puts a line break on each side of a value. Other white space belongs to it.
            yield from stream.literal("\n")
            if not (yield from arguments.copy(key.strip(), "\n</parameter>", "</parameter>")):
                return
        if (yield from arguments.close("</function>", self.closer)) == "</function>":
            yield from stream.accept(self.closer)


def _glm_tags(gap: str) -> TagLayout:
    before_value = ["</arg_key>", gap, "<arg_value>"]
    return TagLayout(
        [], [gap], ["<arg_key>"], before_value, before_value, ["</arg_value>"], [gap], [Hermes.closer]
    )


class Glm45(Hermes):
    """<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>, on several lines."""

    markers = (*Hermes.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    tags: ClassVar[TagLayout] = _glm_tags("\n")

    def read_calls(self, reader: CallReader) -> Reading[None]:
        stream = reader.stream
        yield from stream.space()
        if (yield from stream.peek("{")):
            yield from super().read_calls(reader)
            return
        name, marker = yield from stream.read_until("<arg_key>", self.closer)
        if not (marker and name.strip()):
            return
        arguments = Arguments(reader, name.strip())
        if marker == self.closer:
            reader.out.arguments("{}")
            return
        while True:
            key, _ = yield from stream.read_until("</arg_key>")
            yield from stream.accept("<arg_value>")
            if not (yield from arguments.copy(key.strip(), "</arg_value>")):
                return
            if not (yield from stream.accept("<arg_key>")):
                break
        yield from arguments.close(self.closer)


class Glm47(Glm45):
    """The same on one line."""

    tags = _glm_tags("")


_DSML = "\uff5cDSML\uff5c"  # one token, which begins the name of each tag


class DeepSeekV32(ToolFormat):
    """<function_calls><invoke name="f"><parameter name="key" string="true">value</parameter></invoke>..."""

    opener = f"<{_DSML}function_calls>"
    markers = (_DSML,)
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

    @property
    def opener_parts(self) -> Sequence[str]:
        return ["<", _DSML, "function_calls>"]

    def read_calls(self, reader: CallReader) -> Reading[None]:
        stream = reader.stream
        while (yield from stream.accept(f'<{_DSML}invoke name="')):
            name, marker = yield from stream.read_until('">')
            if not (marker and name):
                return
            yield from stream.space()
            if (yield from stream.peek("{")):
                reader.begin_call(name)
                yield from reader.copy_arguments()
                yield from stream.read_until(f"</{_DSML}invoke>")
                continue
            arguments = Arguments(reader, name)
            while (yield from stream.accept(f'<{_DSML}parameter name="')):
                key, _ = yield from stream.read_until('"')
                attributes, _ = yield from stream.read_until(">")
                types = {"string"} if '"true"' in attributes else set() if '"false"' in attributes else None
                if not (yield from arguments.copy(key, f"</{_DSML}parameter>", types=types)):
                    return
            yield from arguments.close(f"</{_DSML}invoke>")
        yield from stream.accept(f"</{_DSML}function_calls>")
