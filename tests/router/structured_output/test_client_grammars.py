"""What `grammar` and `structural_tag` allow, as the workers' matcher sees it."""

import json

import pytest

from kvrelay_router.errors import RequestError
from tests.router.structured_output.rig import Model

GBNF = 'root ::= item ("+" item)*\nitem ::= [0-9]+ | "(" root ")"'
LARK = '?start: item ("+" item)*\nitem: NUMBER | "(" start ")"\nNUMBER: /[0-9]+/'
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
JSON = {"type": "json_schema", "json_schema": NUMBER}
CALL = {"type": "tag", "begin": "<tool_call>", "content": JSON, "end": "</tool_call>"}
FUNCTION = {"begin": "<f=a>", "content": JSON, "end": "</f>"}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<tool", "<f="], "tags": [CALL, FUNCTION]}
ONE, OTHER = '<tool_call>{"n": 1}</tool_call>', '<f=a>{"n": 2}</f>'


@pytest.fixture(scope="module", params=["text", "special"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("markers"), request.param)


@pytest.mark.parametrize("grammar", [GBNF, LARK])
def test_a_grammar_may_nest_and_starts_where_reasoning_ends(model, grammar):
    def accepts(text):
        return model.accepts(text, structured_outputs={"grammar": grammar})

    assert accepts("(1+(22))+3")
    assert accepts("<think>Hm.</think>\n1+2")
    assert not any(map(accepts, ["(1", "1+", "one", ""]))


def test_structures_constrain_what_follows_a_trigger(model):
    tag = {"structures": [{"begin": "<f=a>", "schema": NUMBER, "end": "</f>"}], "triggers": ["<f="]}
    for fields in (
        {"response_format": {"type": "structural_tag", **tag}},
        {"structured_outputs": {"structural_tag": json.dumps(tag)}},
    ):
        assert model.accepts(f"So {OTHER} and {OTHER}.", **fields)
        assert model.accepts("No call <f here.", **fields)
        assert not model.accepts(OTHER.replace("2", '"x"'), **fields)
        assert not model.accepts("<f=b>", **fields)


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (TRIGGERED, ["", f"a{ONE}b{OTHER}{ONE}"], ["<tool_call>x", "<f=a>{}</f>", "a <toolbox"]),
        (TRIGGERED | {"at_least_one": True}, [ONE + " a" + OTHER], ["", "a" + ONE]),
        (TRIGGERED | {"stop_after_first": True}, ["a", "a" + ONE], [ONE + "a", ONE + ONE]),
        (TRIGGERED | {"excludes": ["no"]}, ["on" + OTHER], ["no" + OTHER, ONE + "no"]),
        (
            {"type": "tags_with_separator", "tags": [CALL], "separator": ","},
            ["", f"{ONE},{ONE}"],
            [ONE + ONE],
        ),
        (
            {
                "type": "sequence",
                "elements": [{"type": "any_text"}, {"type": "const_string", "value": "!"}, CALL],
            },
            ["a!b!" + ONE],
            ["a" + ONE, "a!"],
        ),
        (
            {
                "type": "tag",
                "begin": "[",
                "end": ["x", "]"],
                "content": {"type": "regex", "pattern": "[a-z]+"},
            },
            ["[axx", "[a]"],
            ["[ab", "[x"],
        ),
        (
            {
                "type": "or",
                "elements": [{"type": "grammar", "grammar": GBNF}, CALL | {"content": {"type": "any_text"}}],
            },
            ["(1)", "<tool_call>any</tool_call>"],
            ["<tool_call>any</tool_call>more"],
        ),
    ],
)
def test_formats_allow_their_texts_and_no_others(model, form, good, bad):
    fields = {"response_format": {"type": "structural_tag", "format": form}, "enable_thinking": False}
    assert [text for text in good + bad if model.accepts(text, **fields)] == good


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"grammar": 'root ::= "a" missing'}, "missing"),
        ({"grammar": 'root ::= ("a"'}, "structured_outputs.grammar"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": ""}, "structured_outputs.grammar"),
        ({"structural_tag": {}}, "describes no text"),
        ({"structural_tag": {"format": {"type": "other"}}}, "other"),
        ({"structural_tag": {"format": TRIGGERED | {"triggers": ["<x"]}}}, "no trigger"),
        (
            {"structural_tag": {"format": {"type": "sequence", "elements": [{"type": "any_text"}, JSON]}}},
            "free text",
        ),
        (
            {"structural_tag": {"format": JSON | {"json_schema": {"type": "array", "uniqueItems": True}}}},
            "enforce",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, constraint, cause):
    with pytest.raises(RequestError, match=cause):
        model.prompt(structured_outputs=constraint)
