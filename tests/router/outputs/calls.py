"""Tool calls as each format's models write them, and the reading of them."""

import json
from typing import NamedTuple

from kvrelay_router.outputs.answer_parser import AnswerParser, AnswerSyntax, Reasoning
from kvrelay_router.outputs.detokenizer import StopStrings
from kvrelay_router.outputs.message import MessageBuilder
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS

STRING = {"type": "string"}
TOOLS = {
    "save": {
        "type": "object",
        "properties": {
            "text": STRING,
            "path": STRING,
            "line": {"type": "integer"},
            "more": {"type": "object"},
            "zip": {"allOf": [{"$ref": "#/$defs/Zip"}]},
        },
        "$defs": {"Zip": {"anyOf": [STRING, {"type": "null"}]}},
    },
    "now": {},
}


class Format(NamedTuple):
    parser: str
    head: str  # with NAME
    closers: tuple[str, ...]  # of a call
    key: str = ""  # with KEY; empty if the arguments are JSON
    value_end: str = ""
    before: str = ""  # a run of calls
    between: str = ""
    after: str = ""
    quote: str = ""  # around a string, in place of JSON's quotes and escapes

    def argument(self, key, value):
        is_text = isinstance(value, str)
        head = self.key.replace("KEY", key).replace("IS_TEXT", json.dumps(is_text))
        return head + (value if is_text else json.dumps(value)) + self.value_end

    def value(self, value):
        if self.quote and isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.value(item)}" for key, item in value.items()) + "}"
        if self.quote and isinstance(value, list):
            return f"[{','.join(map(self.value, value))}]"
        is_raw = self.quote and isinstance(value, str)
        return self.quote + value + self.quote if is_raw else json.dumps(value, ensure_ascii=False)

    def call(self, name, arguments):
        tagged = "".join(self.argument(*item) for item in arguments.items())
        body = tagged if self.key else self.value(arguments)
        return self.head.replace("NAME", name) + body + "".join(self.closers)

    def write(self, *calls):
        return self.before + self.between.join(self.call(*call) for call in calls) + self.after

    @property
    def tags(self):
        """Its markup, for values to quote."""
        parts = [self.head.replace("NAME", "save"), *self.closers, self.before, self.after, self.value_end]
        parts += [self.key.replace("KEY", key).replace("IS_TEXT", "true") for key in ("text", "other")]
        return [part.strip() for part in parts if part.strip()]


def _token(words):
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_D = "\uff5cDSML\uff5c"
_BEGIN, _END, _SEPARATOR = _token("tool call begin"), _token("tool call end"), _token("tool sep")
_RUN = {"before": _token("tool calls begin"), "after": _token("tool calls end")}
_NAMED = '{"name": "NAME", "arguments": '
FORMATS = {
    "hermes": Format("hermes", f"<tool_call>\n{_NAMED}", ("}", "\n</tool_call>"), between="\n"),
    "llama3": Format("llama3_json", '{"name": "NAME", "parameters": ', ("}",), between="; "),
    "mistral_list": Format("mistral", _NAMED, ("}",), before="[TOOL_CALLS][", between=", ", after="]"),
    "mistral_args": Format("mistral", "[TOOL_CALLS]NAME[ARGS]", ()),
    "granite": Format("granite", _NAMED, ("}",), before="<|tool_call|>[", between=", ", after="]"),
    "granite_3.1": Format("granite", _NAMED, ("}",), before="<tool_call>[", between=", ", after="]"),
    "nemotron": Format(
        "nemotron_json", _NAMED, ("}",), before="<TOOLCALL>[", between=", ", after="]</TOOLCALL>"
    ),
    "deepseek_v3": Format(
        "deepseek_v3", f"{_BEGIN}function{_SEPARATOR}NAME\n```json\n", ("\n```", _END), between="\n", **_RUN
    ),
    "deepseek_v31": Format("deepseek_v31", f"{_BEGIN}NAME{_SEPARATOR}", (_END,), **_RUN),
    "qwen3_xml": Format(
        "qwen3_xml", "<tool_call>\n<function=NAME>\n", ("</function>\n", "</tool_call>"),
        "<parameter=KEY>\n", "\n</parameter>\n", between="\n",
    ),
    "glm45": Format(
        "glm45", "<tool_call>NAME\n", ("</tool_call>",), "<arg_key>KEY</arg_key>\n<arg_value>",
        "</arg_value>\n", between="\n",
    ),
    "glm47": Format(
        "glm47", "<tool_call>NAME", ("</tool_call>",), "<arg_key>KEY</arg_key><arg_value>", "</arg_value>"
    ),
    # V4's differs from V3.2's only in the name of the block.
    "deepseek_v32": Format(
        "deepseek_v32", f'<{_D}invoke name="NAME">\n', (f"</{_D}invoke>\n",),
        f'<{_D}parameter name="KEY" string="IS_TEXT">', f"</{_D}parameter>\n",
        before=f"<{_D}function_calls>\n", after=f"</{_D}function_calls>",
    ),
    "minimax_m2": Format(
        "minimax_m2", '<invoke name="NAME">\n', ("</invoke>\n",), '<parameter name="KEY">', "</parameter>\n",
        before="<minimax:tool_call>\n", after="</minimax:tool_call>",
    ),
    "kimi_k2": Format(
        "kimi_k2", "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>", ("<|tool_call_end|>",),
        before="<|tool_calls_section_begin|>", after="<|tool_calls_section_end|>",
    ),
    "gemma4": Format("gemma4", "<|tool_call>call:NAME", ("<tool_call|>",), quote='<|"|>'),
}  # fmt: skip
TAGGED = {name: form for name, form in FORMATS.items() if form.key}


class Answer(NamedTuple):
    text: str
    calls: list  # of each one's name, and its arguments or None if they are not JSON
    has_only_whole_calls: bool
    reasoning: str = ""


def read(form, parts, *, tools=TOOLS, stop=None, streams=False, cut=False, reasoning=Reasoning.NONE):
    syntax = AnswerSyntax(reasoning, TOOL_FORMATS[form.parser], tools)
    parser = AnswerParser(syntax, stop and StopStrings([stop], include=False), streams_calls=streams)
    events = [event for part in parts for event in parser.push(part)] + parser.finish(reached_max_tokens=cut)
    message = MessageBuilder("id", 0).gather(events)
    calls = [(call.name, decoded(call.arguments)) for call in message.calls]
    return Answer(message.text, calls, parser.has_only_whole_calls, message.reasoning)


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def split(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 30)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
