"""Models' own chat templates. The trl package has copies: pip install --no-deps trl"""

import dataclasses
import json
import os

import pytest

from kvrelay_router.inputs.bodies import ChatBody
from kvrelay_router.inputs.conversation import render_chat
from kvrelay_router.inputs.decoding import convert_body
from kvrelay_router.outputs.answer_parser import AnswerParser, AnswerSyntax, Reasoning
from kvrelay_router.outputs.message import MessageBuilder
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS
from tests.router.families import published_template
from tests.router.harness import CHAT

FORMATS = {
    "qwen2_5": "hermes", "qwen3": "hermes", "qwen3_thinking_2507": "hermes", "qwen3_coder": "qwen3_xml",
    "qwen3_coder_v2": "qwen3_xml", "qwen3_5_think": "qwen3_xml", "qwen3_6": "qwen3_xml", "glm4moe": "glm45",
    "glm4_7": "glm47", "glm5_1": "glm47", "llama3_1": "llama3_json", "llama3_2": "llama3_json",
    "mistral_medium_3_5": "mistral", "deepseekv3": "deepseek_v3", "deepseekv3_v3": "deepseek_v3",
    "deepseek_r1_distill": "deepseek_v3", "deepseekv3_v5": "deepseek_v31", "deepseekv3_v6": "deepseek_v31",
    "glm5_2": "glm47", "glm5_3": "glm47", "nemotron_3_nano": "qwen3_xml", "nemotron_3_ultra": "qwen3_xml",
    "gemma4_v2": "gemma4", "gemma4_v5": "gemma4", "gemma4_v8": "gemma4", "deepseekv4_1_flash": "deepseek_v41",
    # These know nothing of tools.
    "smollm2": "hermes", "mistral": "hermes", "gemma3": "hermes", "phi4_mini": "hermes", "phi3_5": "hermes",
}  # fmt: skip
PROPERTIES = {
    "code": {"type": "string"}, "line": {"type": "integer"}, "dry": {"type": "boolean"},
    "zip": {"enum": ["10115", "10117"]}, "more": {"type": "object"},
}  # fmt: skip
SCHEMAS = {"edit_file": {"type": "object", "properties": PROPERTIES}}
TOOLS = [
    {"type": "function", "function": {"name": "edit_file", "parameters": SCHEMAS["edit_file"]}},
    {"type": "function", "function": {"name": "tell_time"}},
]
ARGUMENTS = {
    "code": '  if a < b:\n    f("☃")\n',
    "line": 3,
    "dry": True,
    "zip": "10115",
    "more": {"a": [None]},
}
every_template = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture
def render(shared_router, monkeypatch, name):
    template = published_template(name)
    model = shared_router.backend.model
    monkeypatch.setattr(model.tokenizer, "chat_template", lambda with_tools: template)
    return lambda messages, **fields: render_chat(
        convert_body({"messages": messages, **fields}, ChatBody), model
    )


def after_calls(*arguments, **fields):
    calls = [
        {"id": f"call_{index}", "function": {"name": "edit_file", "arguments": text}}
        for index, text in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "OUTCOME"} for call in calls]
    return [*CHAT, {"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


def parse(prompt, text):
    syntax = AnswerSyntax(prompt.reasoning, prompt.tool_format, SCHEMAS, think_tags=prompt.think_tags)
    return MessageBuilder("id", 0).gather(AnswerParser(syntax).finish(text))


@every_template
@pytest.mark.parametrize("num_calls", [1, 2])
def test_the_calls_that_a_template_writes_are_read_back(render, name, num_calls):
    asked = render(CHAT, tools=TOOLS)
    assert asked.tool_format is TOOL_FORMATS[FORMATS[name]]
    assert "edit_file" in asked.text
    assert "tell_time" in asked.text
    whole = render(after_calls(*[json.dumps(ARGUMENTS)] * num_calls), tools=TOOLS).text
    assert whole.count("OUTCOME") == num_calls
    # R1's and Gemma's templates begin a new turn with a think tag, but not a past one.
    begun = asked.text.removesuffix("<think>\n").removesuffix("<|channel>thought\n<channel|>")
    shared = os.path.commonprefix([begun, whole])  # noqa: RUF071
    message = parse(dataclasses.replace(asked, reasoning=Reasoning.NONE), whole[len(shared) :])
    assert [(call.name, json.loads(call.arguments)) for call in message.calls] == [
        ("edit_file", ARGUMENTS)
    ] * num_calls


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "glm4moe", "glm5_1", "mistral_medium_3_5"]
)
def test_the_reasoning_that_a_template_writes_is_read_back(render):
    asked = render(CHAT, tools=TOOLS, reasoning_effort="high")
    whole = render(after_calls("{}", reasoning="Hm."), tools=TOOLS, reasoning_effort="high").text
    assert whole.startswith(asked.text)
    message = parse(asked, whole.removeprefix(asked.text))
    assert (message.reasoning, len(message.calls)) == ("Hm.", 1)


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm5_1", "deepseekv3_v5"])
def test_reasoning_can_be_turned_on_and_off(render):
    for fields in ({"reasoning_effort": "high"}, {"enable_thinking": True}):
        assert render(CHAT, **fields).reasoning is Reasoning.OPEN
    for fields in ({"reasoning_effort": "none"}, {"enable_thinking": False}):
        assert render(CHAT, **fields).reasoning is Reasoning.NONE


@every_template
@pytest.mark.parametrize("arguments", ['{"code": "cut sh', "[]"])
def test_a_bad_call_does_not_end_the_conversation(render, arguments):
    assert "OUTCOME" in render(after_calls(arguments), tools=TOOLS).text


@every_template
def test_instructions_may_come_anywhere(render):
    roles = ["system", "developer", "user", "assistant", "developer", "user", "system"]
    text = render([{"role": role, "content": f"TEXT{index}"} for index, role in enumerate(roles)]).text
    assert [text.count(f"TEXT{index}") for index in range(len(roles))] == [1] * len(roles)


@every_template
@pytest.mark.parametrize("ending", [[], CHAT])
def test_a_conversation_need_not_begin_with_a_user(render, ending):
    system = {"role": "system", "content": "RULES"}
    text = render([system, *after_calls('{"code": "WRITTEN"}')[1:], *ending], tools=TOOLS).text
    assert [text.count(word) for word in ("RULES", "WRITTEN", "OUTCOME")] == [1, 1, 1]
    assert "GREETING" in render([system, {"role": "assistant", "content": "GREETING"}, *ending]).text
    assert "RULES" in render([system]).text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5_1", "mistral_medium_3_5"])
@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "h"}, {"type": "text", "text": "m"}]},
        {"type": "reasoning", "text": "hm"},
    ],
)
def test_a_thinking_part_is_the_turns_reasoning(render, part):
    parts = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "So."}]
    expected = render(after_calls("{}", content="So.", reasoning="hm"), tools=TOOLS).text
    assert render(after_calls("{}", content=parts), tools=TOOLS).text == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    ("begun", "expected"),
    [
        ("<think>\nLet me", Reasoning.OPEN),
        ("<think>\n" + "Long. " * 99, Reasoning.OPEN),
        ("<think>Hm.</think>It is", Reasoning.NONE),
        ("It is", Reasoning.NONE),
        ("The tag <think>", Reasoning.NONE),
    ],
)
def test_a_continued_answer_goes_on_in_its_reasoning_or_after_it(render, begun, expected):
    messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": begun}]
    assert render(messages, continue_final_message=True).reasoning is expected


@pytest.mark.parametrize("name", ["qwen3"])
@pytest.mark.parametrize("tag", ["<think>", "</think>"])
def test_a_think_tag_in_an_earlier_turn_decides_nothing(render, tag):
    assert render([{"role": "user", "content": f"What is {tag}"}]).reasoning is Reasoning.POSSIBLE
