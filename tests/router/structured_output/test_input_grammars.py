"""A custom tool's grammar holds for the text that its client gets, however the model has to spell that."""

import json
import random
import re

import pytest

from kvrelay_router.errors import RequestError
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS
from kvrelay_router.structured_output.spec import InputGrammar
from testing.agents import call
from tests.router.outputs.calls import FORMATS
from tests.router.structured_output.rig import Model, as_tool

TOOL = as_tool({"type": "object", "properties": {"input": {"type": "string"}}}, strict=False)
# Like Codex's patches: each line's pattern runs up to a line break, which JSON spells with a backslash.
EDITS = r"""
start: "BEGIN" LF hunk+ "END" LF?
hunk: "@ " /(.+)/ LF line*  // a comment
    | "\x21"i -> bang
?line.2: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = """
start: sum
sum: sum "+" product | product
product: atom | atom "*" product
atom: NUMBER | "(" sum ")" | "a".."c" ~ 2..3 | "z"{2} ["!"]
%import common (NUMBER, WS)
%ignore WS
"""


@pytest.fixture(scope="module", params=["text", "special"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("markers"), request.param)


def fields(definition, syntax="lark"):
    return TOOL | {"input_grammars": {"edit": InputGrammar(syntax, definition)}, "reasoning_effort": "none"}


@pytest.mark.parametrize(
    ("syntax", "definition", "allowed", "refused"),
    [
        (
            "lark",
            EDITS,
            ['BEGIN\n@ a "b"\\n.py\n+\tx = "é\x01"\n-\n!END', "BEGIN\n!END\n"],
            ["BEGIN\nEND", "BEGIN\n@ \nEND", "BEGIN\n@ a\nb\nEND", "BEGIN\n!END\n\n"],
        ),
        (
            "lark",
            SUMS,
            [" 1.5 *\n(ab+zz !) ", "+".join("1" * 99), "*".join("1" * 99), "(" * 16 + "1" + ")" * 16],
            ["1 1", "(1", "1. 5", "a", "abca", "1+"],
        ),
        ("lark", 'start: e\ne: e "-" e | "(" e ")" | "1"', ["1-(1-1)-" * 9 + "1"], ["1-"]),
        ("lark", r"start: /a.b/s /[\s\S]+/", ['a\nb"\\'], ["a\nb"]),
        ("regex", r'^(?i)a\n[^]x"]+/(?s:.)\p{Lu}.\d{2}$', ["A\n\\\t/\nÉ\\12"], ['a\n"/.É.12', "a\nb/.É\n12"]),
    ],
    ids=["lines", "recursion", "ambiguity", "flags", "regex"],
)
def test_a_grammar_allows_its_texts_in_json_and_between_tags(model, syntax, definition, allowed, refused):
    for name in ("hermes", "qwen3_xml", "glm45"):
        request = fields(definition, syntax) | {"parser": name}
        for text in (*allowed, *refused):
            arguments = {"input": text}
            written = call("edit", **arguments).replace("\\u00e9", "é").replace("\\u00c9", "É")
            written = written if name == "hermes" else FORMATS[name].write(("edit", arguments))
            assert model.accepts(written, **request) == (text in allowed), written
            if text in allowed:
                assert json.loads(model.read(written, **request).calls[0].arguments) == arguments


@pytest.mark.parametrize("parser", TOOL_FORMATS)
def test_whatever_the_grammar_allows_is_read_as_one_of_its_texts(model, parser):
    rng, pattern = random.Random(parser), r'\n?["\\<][\s\S]{0,20}\n'
    prompt = model.prompt(parser, **fields(pattern, "regex"))
    for _ in range(3):
        message, finish = model.random_answer(prompt, rng)
        assert finish == "tool_calls"
        assert re.fullmatch(pattern, json.loads(message.calls[0].arguments)["input"])


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ('start: "a"\n\nb: c', "line 3: c is not defined"),
        ('rule: "a"', "start is not defined"),
        ('start: ("a"', "line 1: ')' is expected"),
        ("start: (\\", "')' is expected"),
        ("%import .secrets.KEY", "'common' is expected"),
        ("start: <|im_end|>", "not '<'"),
        ('start: "a" start', "no text satisfies it"),
        ("start: /(?=a)a/", "look-around"),
        ("start: /[a/", "unclosed character class"),
        ('start: "a"\nstart: "b"', "defined twice"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_tool_and_place(model, definition, cause):
    request = fields(definition)
    with pytest.raises(RequestError, match=f"the tool 'edit'.*{re.escape(cause)}"):
        model.prompt(**request | {"tools": [*request["tools"], {"function": {"name": "other"}}]})
