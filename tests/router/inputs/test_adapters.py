"""The prompts of the families whose publishers have code beside a template, or in its place."""

import datetime
import json
import re
from pathlib import Path

import pytest

from kvrelay_core.config import ModelSource, RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_router.served_model import load_served_model
from tests.router.families import FAMILIES, deepseek
from tests.router.harness import CHAT, WEATHER
from tests.router.inputs.test_delimiters import prompt, serve


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    models = {}

    def render(family, messages, **fields):
        if family not in models:
            models[family] = serve(FAMILIES[family].write(tmp_path_factory.mktemp(family)))
        return prompt(models[family], messages, **fields).text

    return render


def call(name, **arguments):
    return {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(arguments)}}


def result(name, text):
    return {"role": "tool", "tool_call_id": f"call_{name}", "content": text}


# The results come in another order than their calls.
CALLS = [
    {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call("f", a=1), call("g")]},
    result("g", 'say "g"\n'),
    result("f", "F"),
]
EARLIER = [*CHAT, {"role": "assistant", "reasoning": "Old.", "content": "Hello"}]


def test_gpt_oss_gets_the_prompt_that_openais_library_writes(render):
    options = [
        {"type": "string", "description": "S."},
        {"type": "number", "default": {"a": 1}, "nullable": True},
    ]
    inner = {"type": "object", "description": "In.", "properties": {"k": {"type": ["integer", "null"]}}}
    properties = {
        "a": {"type": "integer", "description": "A.\nB.", "enum": [1, 2], "default": 1},
        "b": {"type": "string", "title": "B", "examples": ["x", 1], "default": "é", "nullable": True},
        "c": {"type": "string", "enum": ["x", "y"], "default": "x"},
        "d": inner,
        "e": {"type": "array", "items": inner | {"required": ["k"]}},
        "f": {"oneOf": options, "description": "F.", "default": "x"},
        "g": {"oneOf": options, "description": "S."},
        "h": {"type": "array", "items": {"oneOf": options}},
        "i": {"type": "array"},
        "j": {"anyOf": options, "default": None},
        "k": True,
    }
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    functions = [
        {"name": "f", "description": "One.\n\nTwo.", "parameters": parameters},
        {"name": "g", "description": ""},
    ]
    calls = [CALLS[0], CALLS[2], CALLS[1]]
    messages = [{"role": "system", "content": "Help."}, *EARLIER, {"role": "developer", "content": "More."}]
    text = render(
        "gpt_oss",
        [*messages, *CHAT, *calls],
        tools=[{"function": each} for each in functions],
        reasoning_effort="high",
    )
    # openai-harmony 0.0.8 wrote this. It downloads its vocabulary, so the tests cannot run it.
    written = Path(__file__).with_name("harmony_prompt.txt").read_text()
    assert text == written.replace("TODAY", str(datetime.date.today()))


def test_gpt_oss_is_shown_each_result_after_its_own_call(render):
    text = render("gpt_oss", [*CHAT, *CALLS])
    assert re.findall(r"functions\.(\w)", text) == ["g", "g", "f", "f"]
    assert text.index("Hm.") < text.index("Wait.") < text.index("functions.")


@pytest.mark.parametrize(
    ("fields", "effort"),
    [({}, "medium"), ({"reasoning_effort": "none"}, "low"), ({"enable_thinking": False}, "low"),
     ({"reasoning_effort": "xhigh"}, "high"), ({"reasoning_effort": "max"}, "high")],
)  # fmt: skip
def test_gpt_oss_gets_an_effort_that_it_knows(render, fields, effort):
    assert f"Reasoning: {effort}\n" in render("gpt_oss", CHAT, **fields)


def test_an_answer_that_quotes_a_header_does_not_end_a_conversation_with_gpt_oss(render):
    quoted = "Write <|channel|>final<|message|> first."
    assert quoted in render("gpt_oss", [*CHAT, {"role": "assistant", "content": quoted}, *CHAT])


@pytest.mark.parametrize("flags", [{"tool_call_parser": "hermes"}, {"reasoning_parser": "qwen3"}])
def test_half_of_harmony_is_refused(tmp_path, flags):
    with pytest.raises(StartupError, match="openai_gptoss"):
        load_served_model(
            RouterConfig(ModelSource("m", FAMILIES["gpt_oss"].write(tmp_path), ""), "m", **flags)
        )


def test_gemma_4_goes_on_after_results_though_their_calls_came_with_text(render):
    text = render("gemma4", [*CHAT, *CALLS], enable_thinking=True)
    assert "<|turn>model\n<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:f{a:1}" in text
    assert text.endswith('response:f{value:<|"|>F<|"|>}<tool_response|><|channel>thought\n')


def test_kimis_calls_are_numbered_through_the_conversation(render):
    text = render("kimi_k25", [*CHAT, *CALLS, *CALLS], chat_template_kwargs={"enable_thinking": False})
    assert re.findall(r"functions\.(\w:\d)", text) == ["f:0", "g:1", "g:1", "f:0", "f:2", "g:3", "g:3", "f:2"]
    assert text.endswith("<think></think>")


def test_kimi_k25_is_told_of_its_tools_in_typescript(render):
    properties = {
        "z": {"type": "integer", "minimum": 1, "description": "One.\n\nTwo."},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "default": ["é"]},
        "at": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": ["number", "null"]}]},
    }
    place = {"type": "object", "properties": {"unit": {"enum": ["m", 1]}}, "additionalProperties": False}
    parameters = {"properties": properties, "required": ["z"], "$defs": {"Place": place}}
    tools = [
        {"function": {"name": "f", "description": "Does.", "parameters": parameters}},
        {"function": {"name": "g"}},
    ]
    assert render("kimi_k25", CHAT, tools=tools).split("<|im_middle|>")[1].split("<|im_end|>")[0] == (
        "# Tools\n\n## functions\nnamespace functions {\n"
        'interface Place {\n  unit?: "m" | 1,\n  [k: string]: never\n}\n'
        "// Does.\ntype f = (_: {\n"
        "  // One.\n\n  // Two.\n  // minimum: 1\n  z: number,\n"
        "  at?: Place | number | null,\n"
        '  // Default: ["é"]\n  tags?: Array<\n    // maxLength: 3\n    string\n  >\n'
        "}) => any;\ntype g = (_: {}) => any;\n}\n"
    )


def test_deepseek_v4_has_a_built_in_template_which_keeps_old_reasoning_only_beside_tools(tmp_path):
    (FAMILIES["deepseek_v4"].write(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4", "vocab_size": 999}))
    model = serve(tmp_path)
    assert prompt(model, [*EARLIER, *CHAT]).text == deepseek(
        "<|begin~of~sentence|><|User|>Hi<|Assistant|></think>Hello<|end~of~sentence|>"
        "<|User|>Hi<|Assistant|><think>"
    )
    text = prompt(model, [*EARLIER, *CHAT, *CALLS, *CHAT], tools=[WEATHER], reasoning_effort="max").text
    assert "Reasoning Effort: Beyond" in text
    assert "<think>Old.</think>Hello" in text
    results = '<tool_result>F</tool_result>\n\n<tool_result>say "g"\n</tool_result>'
    assert text.endswith(deepseek(f"<|User|>{results}\n\nHi<|Assistant|><think>"))


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "<think>"),
        ({"thinking": {"type": "enabled"}}, "<think>"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "</think>"),
        ({"reasoning_effort": "none"}, "</think>"),
        ({"enable_thinking": False}, "</think>"),
        ({"chat_template_kwargs": {"thinking": False}}, "</think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "</think>"),
    ],
)
def test_deepseek_v4_thinks_unless_it_is_told_not_to(render, fields, ending):
    assert render("deepseek_v4", CHAT, **fields).endswith(deepseek(f"|><|User|>Hi<|Assistant|>{ending}"))


def test_nemotron_3_super_takes_a_low_effort(render):
    assert "{reasoning effort: low}" in render("nemotron_3", CHAT, reasoning_effort="low")
    assert "reasoning effort" not in render("nemotron_3", CHAT, reasoning_effort="high")
