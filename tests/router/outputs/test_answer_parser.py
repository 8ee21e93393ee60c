"""Reasoning and tool calls, in every format, however the text is cut."""

import json
import random

import pytest

from kvrelay_router.outputs.answer_parser import AnswerParser, AnswerSyntax, Reasoning
from kvrelay_router.outputs.message import MessageBuilder
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS, detect_tool_format

TOOLS = {
    "edit": {
        "properties": {
            "code": {"type": "string"},
            "zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]},
            "line": {"type": "integer"},
            "dry": {"type": "boolean"},
            "more": {"type": "object"},
        },
        "$defs": {"Zip": {"enum": ["10115", "10117"]}},
    },
    "now": {},
}
ARGUMENTS = {
    "code": '  if a < b:\n    f("}\\", "☃")\n',
    "zip": "10115",
    "line": 3,
    "dry": True,
    "more": {"a": [1]},
}
CALLS = [("edit", ARGUMENTS), ("now", {})]
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
TAGGED = ARGUMENTS | {"more": '{"a": [1]}'}


def deepseek(text):
    return text.replace("<|", "<\uff5c").replace("|>", "\uff5c>").replace("_", "\u2581")


ANSWERS = [
    (
        "hermes",
        f'Sure.\n<tool_call>\n{{"name": "edit", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    (
        "hermes",
        f'Sure.<tool_call>{{"arguments":{JSON},"name":"edit"}}</tool_call><tool_call>{{"name":"now"}}',
    ),
    (
        "hermes",
        f'Sure. <tool_call>{{"name": "edit", "arguments": {json.dumps(JSON)}}}</tool_call>'
        '<tool_call>{"name": "now", "arguments": null}</tool_call>\n',
    ),
    ("granite", f'Sure.<|tool_call|>[{{"name": "edit", "arguments": {JSON}}}, {{"name": "now"}}]'),
    (
        "nemotron_json",
        f'Sure.\n\n<TOOLCALL>[{{"name": "edit", "arguments": {JSON}}}, {{"name": "now"}}]</TOOLCALL>',
    ),
    (
        "qwen3_xml",
        "Sure.\n\n<tool_call>\n<function=edit>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in TAGGED.items())
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    (
        "glm45",
        "Sure.\n<tool_call>edit\n"
        + "".join(
            f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in TAGGED.items()
        )
        + "</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    (
        "glm47",
        "Sure.<tool_call>edit"
        + "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in TAGGED.items())
        + "</tool_call><tool_call>now</tool_call>",
    ),
    (
        "llama3_json",
        f'<|python_tag|>{{"name": "edit", "parameters": {JSON}}}; {{"name": "now", "parameters": {{}}}}',
    ),
    (
        "mistral",
        f'Sure.[TOOL_CALLS] [{{"name": "edit", "arguments": {JSON}, "id": "abc"}}, '
        f'{{"name": "now", "arguments": {{}}}}]',
    ),
    ("mistral", f"Sure.[TOOL_CALLS]edit[CALL_ID]abc[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}"),
    ("mistral", f"Sure.[TOOL_CALLS]edit{JSON}[TOOL_CALLS]now{{}}"),
    (
        "deepseek_v3",
        deepseek(
            f"Sure.<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>edit\n```json\n{JSON}\n```"
            "<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>now\n```json\n{}\n```<|tool_call_end|>"
            "<|tool_calls_end|>"
        ),
    ),
    (
        "deepseek_v31",
        deepseek(
            f"Sure.<|tool_calls_begin|><|tool_call_begin|>edit<|tool_sep|>{JSON}<|tool_call_end|>"
            "<|tool_call_begin|>now<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
        ),
    ),
    (
        "deepseek_v32",
        (
            'Sure.\n\n<~function_calls>\n<~invoke name="edit">\n'
            + "".join(
                f'<~parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
                f"{value if isinstance(value, str) else json.dumps(value)}</~parameter>\n"
                for key, value in ARGUMENTS.items()
            )
            + '</~invoke>\n<~invoke name="now">\n</~invoke>\n</~function_calls>'
        ).replace("~", "\uff5cDSML\uff5c"),
    ),
    (
        "qwen3_coder",  # with no opener, and Python's values
        "Sure.\n\n<function=edit>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
        + "</function>\n</tool_call>\n<function=now>\n</function>",
    ),
]
every_answer = pytest.mark.parametrize(("name", "text"), ANSWERS, ids=[name for name, _ in ANSWERS])


def parse(parts, name=None, reasoning=Reasoning.NONE, parallel=True, **ending):
    parser = AnswerParser(AnswerSyntax(reasoning, TOOL_FORMATS.get(name), TOOLS, parallel))
    events = [event for part in parts for event in parser.push(part)] + parser.finish(**ending)
    return MessageBuilder("id", 0).gather(events)


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 40)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


@every_answer
def test_each_format_is_read(name, text):
    message = parse([f"<think>\nHm, <tool_call>?\n</think>\n\n{text}"], name, Reasoning.POSSIBLE)
    assert [(call.name, json.loads(call.arguments)) for call in message.calls] == CALLS
    assert (message.reasoning, message.text) == ("Hm, <tool_call>?", "Sure." if "Sure." in text else "")
    assert len({call.id for call in message.calls}) == 2


@every_answer
def test_the_cuts_make_no_difference_even_to_a_damaged_text(name, text):
    rng = random.Random(text)
    text = f"<think> a </think> {text}"
    damaged = ["".join(part for part in cut(text, rng) if rng.random() > 0.15) for _ in range(40)]
    for sample in [text, *damaged, *(text[:end] for end in range(0, len(text), 7))]:
        expected = parse([sample], name, Reasoning.POSSIBLE)
        assert parse(sample, name, Reasoning.POSSIBLE) == expected
        assert parse(cut(sample, rng), name, Reasoning.POSSIBLE) == expected


@every_answer
def test_only_one_call_is_read_if_only_one_is_allowed(name, text):
    assert [call.name for call in parse(text, name, parallel=False).calls] == ["edit"]


@pytest.mark.parametrize(("name", "text"), [ANSWERS[0], *ANSWERS[3:]], ids=lambda value: value[:12])
def test_a_long_argument_is_sent_before_it_ends_and_a_cut_call_is_not_valid_json(name, text):
    head = text[: text.index("☃")]
    parser = AnswerParser(AnswerSyntax(Reasoning.NONE, TOOL_FORMATS[name], TOOLS))
    assert MessageBuilder("id", 0).gather(parser.push(head)).calls == []  # it may still break
    assert "if a < b" in MessageBuilder("id", 0).gather(parser.push("x" * 300)).calls[0].arguments
    with pytest.raises(json.JSONDecodeError):
        json.loads(parse([head], name, reached_max_tokens=True).calls[0].arguments)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> to call, or <tool_"),
        ("hermes", '<tool_call>{"nam'),
        ("qwen3_xml", "<tool_call>\n<function="),
        ("qwen3_xml", "Write <function=other> or <function=\n."),
        ("glm45", "<tool_call>no"),
        ("mistral", "[TOOL_CALLS] [1, 2]"),
        ("llama3_json", ' {"name": "Ada", "born": 1815} '),
        ("llama3_json", "Plain {text}."),
    ],
)
def test_what_is_not_a_call_stays_text(name, text):
    message = parse(text, name)
    assert (message.text, message.calls) == (text, [])


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        (Reasoning.POSSIBLE, "\n<think>\na\n</think>\n\nb </think>", ("a", "b </think>")),
        (Reasoning.POSSIBLE, " b <think>", ("", " b <think>")),
        (Reasoning.OPEN, "a</think>b", ("a", "b")),
        (Reasoning.OPEN, "cut short </thi", ("cut short </thi", "")),
        (Reasoning.NONE, "<think>b", ("", "<think>b")),
    ],
)
def test_reasoning_is_split_from_text(reasoning, text, expected):
    message = parse(text, reasoning=reasoning)
    assert (message.reasoning, message.text) == expected


@every_answer
def test_the_format_is_told_from_a_template_that_writes_it(name, text):
    headers = {"llama3_json": "<|start_header_id|>ipython", "granite": "<|start_of_role|>"}
    assert detect_tool_format(text + headers.get(name, "")) is TOOL_FORMATS[name]


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_call_ends_reasoning_that_the_model_never_closes(is_cut_short):
    text = "Hm.\n<tool_call>\n<function=now>\n</function>\n</tool_call>"
    parser = AnswerParser(AnswerSyntax(Reasoning.OPEN, TOOL_FORMATS["qwen3_xml"], TOOLS))
    events = [event for character in text for event in parser.push(character)]
    message = MessageBuilder("id", 0).gather(events + parser.finish(reached_max_tokens=is_cut_short))
    expected = (text, []) if is_cut_short else ("Hm.", ["now"])
    assert (message.reasoning, [call.name for call in message.calls]) == expected


def test_continued_reasoning_keeps_its_first_space():
    parser = AnswerParser(AnswerSyntax(Reasoning.OPEN), continues=True)
    message = MessageBuilder("id", 0).gather(parser.finish(" see.\n</think>\n\nYes."))
    assert (message.reasoning, message.text) == (" see.", "Yes.")
