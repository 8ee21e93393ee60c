"""What a request's grammar allows, as the workers' matcher sees it, and that the parser reads all of that."""

import itertools
import json
import random
import sys

import jsonschema
import pytest

from kvrelay_router.errors import RequestError
from kvrelay_router.outputs.message import MessageBuilder
from kvrelay_router.outputs.output_processor import OutputProcessor
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS
from kvrelay_router.request import ChoiceLog
from tests.router.harness import WEATHER
from tests.router.outputs.calls import FORMATS
from tests.router.structured_output.rig import Model, as_tool

PICK = {
    "type": "function",
    "function": {
        "name": "pick",
        "strict": True,
        "parameters": {
            "properties": {"x": {"enum": [1, "é"]}},
            "required": ["x"],
            "additionalProperties": False,
        },
    },
}
NOW = {"type": "function", "function": {"name": "now"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "pick", "schema": PICK["function"]["parameters"]}}
GOOD = '<tool_call>\n{"name": "pick", "arguments": {"x": 1}}\n</tool_call>'
BAD = GOOD.replace("1", "2")


@pytest.fixture(scope="module", params=["text", "added", "special"])
def model(request, tmp_path_factory):
    """Models differ in whether a marker such as <tool_call> is one token."""
    return Model(tmp_path_factory.mktemp("markers"), request.param)


@pytest.mark.parametrize("parser", TOOL_FORMATS)
def test_whatever_a_forced_call_allows_is_read_as_valid_calls(model, parser):
    rng = random.Random(parser)
    common = {"parser": parser, "tools": [PICK, NOW], "reasoning_effort": "none"}
    valid = [("pick", {"x": 1}), ("pick", {"x": "é"}), ("now", {})]
    required = model.prompt(tool_choice="required", **common)
    named = model.prompt(tool_choice={"type": "function", "function": {"name": "pick"}}, **common)
    for _ in range(5):
        message, finish = model.random_answer(required, rng)
        assert (message.text, finish) == ("", "tool_calls")
        assert all((call.name, json.loads(call.arguments)) in valid for call in message.calls)
        assert [call.name for call in model.random_answer(named, rng)[0].calls] == ["pick"]


EDIT = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
        "line": {"type": "integer", "minimum": 1},
        "more": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["code", "unit"],
    "$defs": {"Unit": {"enum": ["1", "12"]}},
}


@pytest.mark.slow
@pytest.mark.parametrize("parser", TOOL_FORMATS)
def test_a_forced_call_whose_strings_quote_its_own_markup_is_read_as_a_valid_call(model, parser):
    form, rng = TOOL_FORMATS[parser], random.Random(parser)
    phrases = [*form.markers, *form.closers, form.call_start, "\n", " ", '"', "}", "null", "</think>", "```"]
    phrases += [form.string_quote, ":"] * 2 * bool(form.string_quote)
    if form.tags:
        phrases += [form.value_end, form.value_end, form.key_start + "note>\n"]
    for schema in (EDIT, {"additionalProperties": {"type": "string"}}):
        prompt = model.prompt(parser, **as_tool(schema), reasoning_effort="none", stream=True)
        for _ in range(4):
            message, finish = model.random_answer(prompt, rng, phrases)
            assert (message.text, finish, len(message.calls)) == ("", "tool_calls", 1)
            jsonschema.validate(json.loads(message.calls[0].arguments), schema)


def tagged_call(parser, **arguments):
    """As the model's own template writes it."""
    head, argument, tail = {
        "qwen3_xml": ("\n<function=edit>\n", "<parameter={0}>\n{1}\n</parameter>\n", "</function>\n"),
        "glm45": ("edit\n", "<arg_key>{0}</arg_key>\n<arg_value>{1}</arg_value>\n", ""),
        "glm47": ("edit", "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>", ""),
        "deepseek_v32": (
            '\n<~invoke name="edit">\n',
            '<~parameter name="{0}" string="{2}">{1}</~parameter>\n',
            "</~invoke>\n",
        ),
    }[parser]
    tag = "~function_calls" if parser == "deepseek_v32" else "tool_call"
    written = "".join(
        argument.format(
            key,
            *(
                (value, "true")
                if isinstance(value, str)
                else (json.dumps(value, ensure_ascii=False), "false")
            ),
        )
        for key, value in arguments.items()
    )
    return f"<{tag}>{head}{written}{tail}</{tag}>".replace("~", "\uff5cDSML\uff5c")


@pytest.mark.parametrize("parser", ["qwen3_xml", "glm45", "glm47", "deepseek_v32"])
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_constrained_call_keeps_the_models_own_tags(model, parser, choice):
    tools = [{"type": "function", "function": {"name": "edit", "parameters": EDIT, "strict": True}}, PICK]
    fields = {"parser": parser, "tools": tools, "tool_choice": choice, "reasoning_effort": "none"}
    least = {"code": ' if a < b:\n  "</☃"\n', "unit": "1"}
    most = least | {"unit": None, "note": "7", "line": 3, "more": ["12"], "tags": ["</parameter>"]}
    prompt = model.prompt(**fields)
    for arguments in (least, most, {"code": "", "unit": "12", "note": None}):
        text = ("Look:\n" if choice == "auto" else "") + tagged_call(parser, **arguments)
        assert model.accepts(text, **fields)
        log = ChoiceLog(model.served.tokenizer.encode(text, add_special_tokens=False), [], "stop")
        (call,) = (
            MessageBuilder("id", 0)
            .gather(OutputProcessor(0, log, prompt.text_options[0]).advance(999).events)
            .calls
        )
        assert json.loads(call.arguments) == arguments
    for wrong in ({"code": "a"}, least | {"unit": "2"}, least | {"line": 0}, least | {"more": [1]}):
        assert not model.accepts(tagged_call(parser, **wrong), **fields)


def test_gemmas_notation_is_kept_for_every_value_that_it_can_constrain(model):
    gemma = FORMATS["gemma4"]
    schema = EDIT | {"properties": EDIT["properties"] | {"id": {"type": "string", "pattern": "^a+$"}}}
    fields = as_tool(schema) | {"parser": "gemma4", "reasoning_effort": "none"}
    least = {"code": ' if a < b:\n  "}\\"\n', "unit": "1"}
    for arguments in (
        least,
        least | {"unit": None, "note": "", "line": 3, "more": ["12"], "tags": ["a:", ""]},
    ):
        assert model.accepts(text := gemma.write(("edit", arguments)), **fields)
        assert json.loads(model.read(text, **fields).calls[0].arguments) == arguments
    for wrong in ({"code": "a"}, least | {"unit": "2"}, least | {"line": 0}, least | {"id": "b"}):
        assert not model.accepts(gemma.write(("edit", wrong)), **fields)
    assert model.accepts(gemma.write(("edit", least)).replace("unit:", 'id:"aa",unit:'), **fields)


def test_what_tags_cannot_enforce_is_written_as_json(model):
    parameters = {"properties": {"code": {"type": "string", "pattern": "^a+$"}}}
    tools = [{"type": "function", "function": {"name": "edit", "parameters": parameters}}]
    fields = {"parser": "qwen3_xml", "tools": tools, "tool_choice": "required"}
    assert model.accepts('<tool_call>\n{"name": "edit", "arguments": {"code": "aa"}}\n</tool_call>', **fields)
    assert not model.accepts(tagged_call("qwen3_xml", code="b"), **fields)


def test_a_strict_tool_constrains_only_the_calls(model):
    tools = [PICK, WEATHER]
    assert model.accepts("Any <text>.", tools=tools)
    assert model.accepts(f"<think>\nHm.\n</think>\n\nLook:\n{GOOD}\n{GOOD}", tools=tools)
    assert not model.accepts(f"Look:\n{BAD}", tools=tools)
    assert not model.accepts(f"{GOOD}\n{GOOD}", tools=tools, parallel_tool_calls=False)
    assert model.prompt(tools=[WEATHER]).requests[0].params.grammar is None
    assert model.accepts("Text.", tools=tools, parser="llama3_json")
    assert not model.accepts('{"name": "pick", "parameters": {}}', tools=tools, parser="llama3_json")


def test_a_grammar_starts_where_reasoning_ends(model):
    assert model.accepts('<think>{not json</think>\n\n{"x": 1}', response_format=SCHEMA)
    assert model.accepts('{"x":1}', response_format=SCHEMA)
    assert not model.accepts("<think>a</think>b", response_format=SCHEMA)
    assert model.accepts('a\n</think>\n{"x": 1}', response_format=SCHEMA, reasoning_effort="high")
    assert not model.accepts('{"x": 1}', response_format=SCHEMA, reasoning_effort="high")
    assert not model.accepts('<think>a</think>{"x": 1}', response_format=SCHEMA, reasoning_effort="none")


def test_a_format_and_tools_allow_either(model):
    for text, is_allowed in [('{"x": 1}', True), (GOOD, True), ("Text.", False)]:
        assert model.accepts(text, response_format=SCHEMA, tools=[PICK]) == is_allowed


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1, null]}', "[1]"),
        ({"structured_outputs": {"json": '{"type": "integer"}'}}, "12", "1.5"),
        ({"structured_outputs": {"regex": r"^\d+/[a-c]\n?$"}}, "12/a", "12/d"),
        ({"structured_outputs": {"choice": ["a.b", "c/☃\n"]}}, "c/☃\n", "axb"),
        ({"guided_choice": ["yes", "no"]}, "no", "n"),
    ],
)
def test_constraints(model, fields, good, bad):
    assert model.accepts(good, **fields)
    assert not model.accepts(bad, **fields)


@pytest.mark.parametrize("model", ["added"], indirect=True)
def test_a_server_that_is_not_on_linux_refuses_constraints_and_serves_the_rest(model, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RequestError, match=r"runs on Linux.*leave out response_format"):
        model.prompt(response_format=SCHEMA)
    assert model.prompt(tools=[WEATHER]).requests


def json_call(parser, arguments):
    return TOOL_FORMATS[parser].write_calls([("edit", json.dumps(arguments))])


@pytest.mark.parametrize("model", ["added"], indirect=True)
@pytest.mark.parametrize("parser", ["hermes", "mistral", "qwen3_xml", "glm45", "deepseek_v32"])
def test_arguments_come_in_any_order_and_each_at_most_once(model, parser):
    def call(arguments):
        return tagged_call(parser, **arguments) if TOOL_FORMATS[parser].tags else json_call(parser, arguments)

    inner = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "number"}}}
    properties = {"a": {"type": "string"}, "ab": {"type": "integer"}, "c": {"$ref": "#/$defs/list"}}
    schema = {
        "properties": properties,
        "required": ["ab"],
        "$defs": {"list": {"type": "array", "items": inner}},
    }
    fields = as_tool(schema) | {"parser": parser}
    for order in itertools.permutations({"a": "7", "ab": 1, "c": [{"y": 1.5, "x": 2}, {}]}.items()):
        assert model.accepts(text := call(dict(order)), **fields)
        assert list(json.loads(model.read(text, **fields).calls[0].arguments).items()) == list(order)
    assert model.accepts(call({"ab": 1}), **fields)
    assert not model.accepts(call({"a": "7"}), **fields)
    assert not model.accepts(call({"ab": 1, "zz": 2}).replace("zz", "ab"), **fields)


@pytest.mark.parametrize("model", ["added"], indirect=True)
@pytest.mark.parametrize("num_required", [0, 2, 64, 66])
def test_any_order_holds_for_more_arguments_than_a_rule_has_bits(model, num_required):
    names = [f"p{index}" for index in range(70)]
    schema = {"properties": {name: {"type": "integer"} for name in names}, "required": names[:num_required]}
    arguments = dict.fromkeys([*names[:2], *names[:1:-1]], 1)
    assert model.accepts(json_call("hermes", arguments), **as_tool(schema))
    del arguments["p1"]
    assert model.accepts(json_call("hermes", arguments), **as_tool(schema)) == (num_required == 0)


@pytest.mark.parametrize("model", ["added"], indirect=True)
def test_free_keys_mix_with_declared_ones_and_cannot_stand_in_for_them(model):
    properties = {"a": {"type": "integer"}, "b": {"type": "integer"}}
    fields = as_tool({"properties": properties, "additionalProperties": {"type": "string"}})
    assert model.accepts(json_call("hermes", {"ax": "1", "b": 2, "z": "", "a": 1}), **fields)
    assert not model.accepts(json_call("hermes", {"a": "1"}), **fields)


@pytest.mark.parametrize("model", ["added"], indirect=True)
@pytest.mark.parametrize("parser", ["qwen3_xml", "glm45", "glm47", "deepseek_v32"])
@pytest.mark.slow
def test_a_value_that_looks_like_markup_is_read_back_exactly(model, parser):
    pieces = ["\n", " ", "<", '"', "null", "1", "{", "</function>", "<parameter=n>", "</invoke>", "é", "\\"]
    properties = {"s": {"type": "string"}, "n": {"type": "number"}, "l": {"type": "array"}}
    fields, rng = as_tool({"properties": properties}) | {"parser": parser}, random.Random(parser)
    for _ in range(40):
        text = "".join(rng.choices(pieces, k=rng.randrange(5)))
        arguments = dict(rng.sample([("s", text), ("n", -1e300), ("l", [text, "</parameter>"])], 2))
        written = tagged_call(parser, **arguments).replace("e+300", "e+999")
        assert model.accepts(written, **fields)
        (call,) = model.read(written, **fields).calls
        assert json.loads(call.arguments.replace("e+999", "e+300")) == arguments


@pytest.mark.slow
def test_endless_deep_and_huge_schemas_get_an_answer(router):
    def status(schema):
        form = f'{{"type": "json_schema", "json_schema": {{"schema": {schema}}}}}'
        return router.http.post(
            "/v1/completions", content=f'{{"prompt": "a", "response_format": {form}}}'
        ).status_code

    def nested(depth):
        return '{"type": "array", "items": ' * depth + "{}" + "}" * depth

    assert status('{"$ref": "#"}') == 400
    assert [status(nested(depth)) for depth in (90, 200, 3000)] == [200, 400, 400]
    assert status(json.dumps({"enum": [f"v{i}" for i in range(50_000)]})) in (200, 400)
    assert status(json.dumps({"enum": [f"value {i}" for i in range(200_000)]})) == 400
    assert status('{"$ref": "other.json"}') == 400


ODD_SCHEMAS = [
    True, False, 5, {"type": "not-a-type"}, {"type": 5}, {"type": []}, {"enum": []}, {"enum": 5},
    {"enum": [[]]}, {"type": "string", "enum": "ab"}, {"type": "string", "enum": [1]},
    {"const": "a", "type": "null"}, {"$ref": "#"}, {"$ref": "#/$defs/absent"}, {"$ref": "#/$defs/loop"},
    {"$ref": 5}, {"anyOf": []}, {"anyOf": 5}, {"type": "string", "pattern": "("}, {"properties": []},
    {"type": "integer", "minimum": 2, "maximum": 1}, {"required": 5}, {"required": [[]]},
]  # fmt: skip


@pytest.mark.parametrize("model", ["added"], indirect=True)
@pytest.mark.parametrize("strict", [False, True])
def test_an_odd_tool_is_refused_or_gives_a_grammar_that_a_worker_can_run(model, strict):
    definitions = {"$defs": {"loop": {"$ref": "#/$defs/loop"}}}
    nested = [{"properties": {"a": schema}, "required": ["a"]} | definitions for schema in ODD_SCHEMAS]
    for parameters in [*ODD_SCHEMAS, *nested]:
        tool = {"function": {"name": "f", "parameters": parameters, "strict": strict}}
        try:
            prompt = model.prompt("qwen3_xml", tools=[tool], tool_choice="required")
        except RequestError as error:
            assert error.status == 400  # noqa: PT017
        else:
            assert model.grammars.start(prompt.requests[0].params.grammar, []).allowed()
