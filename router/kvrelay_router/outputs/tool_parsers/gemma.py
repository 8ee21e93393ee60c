"""Gemma 4's calls, whose arguments are JSON with bare keys, and with a token for a string's quotes."""

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.format import TOOL_NAME, CallLayout, ToolParser


class Gemma4ToolParser(ToolParser):
    """<|tool_call>call:f{key:<|"|>value<|"|>,other:[1,2]}<tool_call|>"""

    opener = "<|tool_call>"
    opener_parts = (opener,)
    closers = ("<tool_call|>",)
    string_quote = '<|"|>'
    markers = (opener, *closers, string_quote)
    reserves_markers = True
    end_markers = ("<turn|>", "<|tool_response>")
    layout = CallLayout(["call:"], [], closers, [opener])

    def read_call(self) -> Reading[bool]:
        stream = self.stream
        yield from stream.accept("call:", ":")
        yield from stream.space()
        if not self.begin_call((yield from stream.read_run(TOOL_NAME))):
            return False
        yield from stream.space()
        if (yield from stream.peek("{")):
            return (yield from self.read_json_arguments())
        self.write("{")
        return bool((yield from stream.peek(*self.closers)))
