"""The calls of gpt-oss. Each is a message of its own, whose header names the tool."""

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.format import CallLayout, ToolParser

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"


class HarmonyToolParser(ToolParser):
    """<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>

    `HarmonyParser` reads the headers, and hands over the body of each message that is for a tool.
    """

    opener = ""
    opener_parts = ()
    closers = (END, CALL, RETURN)
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, *closers)
    reserves_markers = True
    end_markers = (CALL, RETURN)
    layout = CallLayout(
        before_name=[CHANNEL, "commentary to=functions."],
        after_name=[" ", CONSTRAIN, "json", MESSAGE],
        after_arguments=[],
        between_calls=[CALL, START, "assistant"],
    )

    def read_body(self, name: str) -> Reading[bool]:
        """False if it is no call. What has been read by then becomes text."""
        start = self.stream.offset
        if is_call := self.begin_call(name) and (yield from self.read_call()):
            self.finish_call()
        else:
            yield from self.give_up_call(start)
        return is_call

    def read_call(self) -> Reading[bool]:
        stream = self.stream
        yield from stream.space()
        if (yield from stream.peek("{")):
            return (yield from self.read_json_arguments())
        self.write("{")
        return bool((yield from stream.peek(*self.closers))) or (stream.exhausted and not stream.cut_by)
