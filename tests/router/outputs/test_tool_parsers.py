"""Awkward values and models' slips, in every format: the result is the call or text, never a wrong call."""

import random
import sys

import pytest

from kvrelay_router.outputs.answer_parser import Reasoning
from testing.fuzzing import fuzz
from tests.router.outputs.calls import FORMATS, STRING, TAGGED, TOOLS, Answer, read, split

every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
every_tagged_format = pytest.mark.parametrize("form", TAGGED.values(), ids=TAGGED)
QWEN, HERMES, GLM = FORMATS["qwen3_xml"], FORMATS["hermes"], FORMATS["glm47"]
GEMMA, KIMI = FORMATS["gemma4"], FORMATS["kimi_k2"]
SAVE = ("save", {"text": "hi", "path": "a.py"})
NOW = ("now", {})
PLAIN = [
    "a",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    "\\n",
    "}",
    "]",
    "{",
    "<",
    "</",
    "<b>",
    "☃",
    "🙂",
    "12",
    "true",
    "`",
    "\t",
]


def read_every_way(form, text, rng=None, **options):
    """The answer, which must not depend on the splits. Streaming may add only calls that are not JSON."""
    answer = read(form, [text], **options)
    assert read(form, split(text, rng) if rng else text, **options) == answer, text
    streamed = read(form, split(text, rng) if rng else text, streams=True, **options)
    assert streamed.text == answer.text, text
    assert whole(streamed) == whole(answer), text
    for result in (answer, streamed):
        assert result.has_only_whole_calls == (bool(result.calls) and whole(result) == result.calls), text
    assert options.get("cut") or whole(answer) == answer.calls, text
    return answer


def whole(answer):
    return [call for call in answer.calls if call[1] is not None]


def called(*calls, text=""):
    return Answer(text, list(calls), True)


def random_calls(rng, fragments):
    def text():
        return "".join(rng.choices(fragments, k=rng.randrange(5))) + rng.choice(["", "."]) + rng.choice(PLAIN)

    def call():
        arguments = {"text": text(), "path": text(), "line": 3, "more": {"a": [text()]}, "zip": "10115"}
        return "save", {key: arguments[key] for key in rng.sample(list(arguments), rng.randrange(1, 5))}

    return [rng.choice([call, call, call, lambda: NOW])() for _ in range(rng.randrange(1, 3))]


def assert_calls_or_text(answer, calls, text):
    """The calls up to some point, and the rest as text."""
    assert answer.calls == calls[: len(answer.calls)], text
    if len(answer.calls) < len(calls):
        assert answer.text, text
        assert answer.text == text if not answer.calls else text.endswith(answer.text), text


@every_format
def test_awkward_values_and_quoted_tags_are_read_exactly(form):
    rng = random.Random(form.head)
    fragments = PLAIN + [template.format(tag) for tag in form.tags for template in ('x = "{}";', "a {} b")]
    for _ in range(60):
        calls = random_calls(rng, fragments)
        assert read_every_way(form, form.write(*calls), rng) == called(*calls), form.write(*calls)


@every_format
def test_a_value_may_quote_whole_calls(form):
    for template in ("{}", "For example:\n{}\nThat is all.\n", 'assert parse("{}")', "{0}\n{0}\n"):
        for example in (SAVE, NOW):
            calls = [("save", {"text": template.format(form.write(example)), "path": "b.md"}), NOW]
            assert read_every_way(form, form.write(*calls)) == called(*calls)


@every_format
def test_bare_tags_in_values_give_the_calls_or_text(form):
    rng = random.Random(form.head)
    for _ in range(60):
        calls = random_calls(rng, PLAIN + [f"{tag}x" for tag in form.tags] * 2)
        # Where `text` is absent, a value that quotes its key is letter for letter a dropped closer.
        calls = [(name, arguments and {"text": "a"} | arguments) for name, arguments in calls]
        text = form.write(*calls)
        assert_calls_or_text(read_every_way(form, text, rng), calls, text)


def slips(form, calls):
    """The calls with each closer dropped and doubled in turn, and with no wrapper."""
    parts = [form.before]
    for index, (name, arguments) in enumerate(calls):
        body = form.call(name, arguments).removesuffix("".join(form.closers))
        parts += [form.between * bool(index), body, *([closer] for closer in form.closers)]
    parts.append([form.after])
    for slipped in (part for part in parts if isinstance(part, list)):
        for count in (0, 2):
            yield "".join(p[0] * (count if p is slipped else 1) if isinstance(p, list) else p for p in parts)
    text = form.write(*calls)
    if form.key:
        closer = form.value_end.lstrip("\n")
        pieces = text.split(closer)
        for index in range(1, len(pieces)):
            for slip in (form.value_end.endswith("\n") * "\n" * (closer == form.value_end), closer * 2):
                yield closer.join(pieces[:index]) + slip + closer.join(pieces[index:])
    if form.parser.startswith(("deepseek", "kimi", "minimax")):
        yield text.removeprefix(form.before).removesuffix(form.after)
    if form is QWEN:
        yield text.replace("<tool_call>\n", "").replace("</tool_call>", "")


@every_format
def test_a_dropped_or_doubled_closer_and_a_missing_wrapper_are_read_through(form):
    calls = [("save", {"text": "a < b\n", "line": 3, "path": "a.py"}), NOW, SAVE]
    for text in slips(form, calls):
        if text.count("```") <= 2 * len(calls):
            assert read_every_way(form, text) == called(*calls), text


@every_format
def test_slips_with_awkward_values_give_the_calls_or_text(form):
    rng = random.Random(form.head)
    for _ in range(16):
        calls = random_calls(rng, PLAIN)
        # After a space, a doubled closer is letter for letter a value that ends by naming it.
        for text in (
            text for text in slips(form, calls) if f" {form.value_end * 2}" not in text or not form.key
        ):
            assert_calls_or_text(read_every_way(form, text, rng), calls, text)


@every_format
def test_a_cut_anywhere_leaves_whole_calls_and_nothing_that_could_be_run(form):
    calls = [("save", {"text": f'x = "{form.value_end.strip()}" ☃', "line": 12, "more": {"a": [1]}}), SAVE]
    text, rng = form.write(*calls), random.Random(0)
    for end in range(len(text)):
        found = whole(read_every_way(form, text[:end], rng, cut=True))
        assert found == calls[: len(found)], text[:end]
        stopped = read(form, [f"{text[:end]}§{text[end:]}"], stop="§", streams=True)
        assert stopped.calls == calls[: len(stopped.calls)], text[:end]
        assert stopped.calls or stopped.text == text[:end]


@every_format
def test_a_stop_string_that_is_the_calls_closer_leaves_it_whole(form):
    for closer in (closer.strip() for closer in form.closers if "<" in closer):
        for call in (SAVE, NOW):
            assert read(form, form.write(call), stop=closer) == called(call)


@every_format
def test_prose_that_names_the_tags_is_text_and_hides_no_call(form):
    parser_tags = [tag.partition("save")[0].partition("\n")[0] for tag in form.tags]
    sentences = [f"Calls begin with {a} and end with {b}." for a in parser_tags for b in parser_tags]
    sentences += [
        f"Use {a}name{b} or {a} save {{this}}." for a, b in zip(parser_tags, form.tags[::-1], strict=True)
    ]
    sentences += [
        f"Write `{form.write(NOW).replace(chr(10), '')}` for the time.",
        form.write(("other", {"a": "b"})),
    ]
    for text in sentences:
        assert read_every_way(form, text) == Answer(text, [], False)
        if form.parser != "llama3_json":
            answer = read(form, [f"{text}\n{form.write(SAVE)}"])
            assert (answer.text.strip(), answer.calls) == (text, [SAVE])


@pytest.mark.parametrize("form", [QWEN, GLM])
def test_a_sentence_that_puts_a_tool_in_the_tags_is_text(form):
    bare = form.write(NOW).replace("\n", "")
    unclosed = bare.partition("</")[0]
    for text in (f"Write {bare} for the time.", f"The time is {bare}.", f"I could write {unclosed}"):
        assert read_every_way(form, text) == Answer(text, [], False)
    assert read_every_way(form, f"Let me look {bare}") == called(NOW, text="Let me look")
    assert read_every_way(form, f"Twice {bare}{bare}\nDone.").calls == [NOW, NOW]
    assert read_every_way(form, f"One moment. {bare} Done.").calls == [NOW]


@pytest.mark.parametrize("name", ["STRING", "str"])
def test_other_spellings_of_the_string_type_keep_a_number_text(name):
    call, tools = ("save", {"zip": "10115"}), {"save": {"properties": {"zip": {"type": name}}}}
    assert read_every_way(QWEN, QWEN.write(call), tools=tools) == called(call)


@every_format
def test_text_after_a_call_is_kept_even_if_its_closer_was_dropped(form):
    for text in (form.write(SAVE), form.write(SAVE).removesuffix(form.after).removesuffix("</tool_call>")):
        answer = read_every_way(form, f"{text}\nDone <b>.")
        assert answer in (called(SAVE, text="Done <b>."), Answer(f"{text}\nDone <b>.", [], False))
    assert read(form, [f"{form.write(SAVE)}\nDone."]) == called(SAVE, text="Done.")


@every_tagged_format
def test_a_value_may_end_with_a_quoted_closer_or_pair(form):
    closer = form.value_end.strip()
    pair = form.argument("other", "1").strip()
    for value in (f'end = "{closer}"', f"it ends with {closer}", closer, pair, f"{pair}\n{pair}\n"):
        call = ("save", {"text": value, "path": "a.py"})
        assert read_every_way(form, form.write(call)) == called(call)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN, QWEN.write(SAVE).replace("hi\n</parameter>", "hi\n</text>")),
        (QWEN, QWEN.write(SAVE).replace("=path>", "=path")),
        (QWEN, QWEN.write(SAVE).replace("=path>", '="path">')),
        (QWEN, QWEN.write(SAVE).replace("\n", "")),
        (QWEN, QWEN.write(SAVE).replace("\n", "").replace("</parameter>", "")),
        (QWEN, "<tool_call>\n" + QWEN.write(SAVE)),
        (GLM, GLM.write(SAVE).replace("<arg_value>a.py", "a.py")),
        (GLM, GLM.write(SAVE).replace("</arg_key>", "")),
        (GLM, '<tool_call>save{"text": "hi", "path": "a.py"}</tool_call>'),
        (GEMMA, GEMMA.write(SAVE).replace("call:", ":")),
        (GEMMA, GEMMA.write(SAVE).replace('<|"|>', '"')),
        (GEMMA, GEMMA.write(SAVE).replace('<|"|>', "")),
        (GEMMA, GEMMA.write(SAVE).replace(",path:", ', <|"|>path<|"|>: ').replace("}", "")),
        (KIMI, KIMI.write(SAVE).replace("functions.save:0", " save ")),
        (HERMES, HERMES.write(SAVE).replace("}}", "")),
        (HERMES, HERMES.write(SAVE).replace("}}", ",},}")),
    ],
)
def test_other_slips_that_have_one_meaning(form, text):
    assert read_every_way(form, text) == called(SAVE)


def test_json_is_mended_where_it_has_one_meaning():
    text = (
        '<tool_call>{"name": "save", "arguments": {"text": "a\n\\d+\\.\\\'", "more": {"a": [True, None,]}}}'
    )
    assert read_every_way(HERMES, text) == called(
        ("save", {"text": "a\n\\d+\\.'", "more": {"a": [True, None]}})
    )


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN, QWEN.write(SAVE).replace("=path>", ' name="path">')),
        (QWEN, QWEN.write(SAVE).replace("=path>", "=text>")),
        (QWEN, QWEN.write(SAVE).replace("<parameter=path>", "and\n<parameter=path>")),
        (QWEN, QWEN.write(SAVE).replace("<parameter=text>", "text:")),
        (QWEN, QWEN.write(SAVE).partition(".py")[0]),
        (GEMMA, GEMMA.write(SAVE).replace('hi<|"|>', "hi")),
        (GEMMA, GEMMA.write(SAVE).replace(",", " ")),
        (HERMES, HERMES.write(SAVE).replace("hi", 'say "hi" now')),
        (HERMES, HERMES.write(SAVE).replace("hi", 'a "}} b')),
        (HERMES, HERMES.write(SAVE).replace('"hi"', '"hi"}')),
        (HERMES, HERMES.write(SAVE).replace('"hi"', '"hi"}}')),
        (HERMES, HERMES.write(SAVE).replace("a.py", "C:\\Users\\new")),
        (HERMES, HERMES.write(SAVE).replace('"hi"', "NaN")),
        (HERMES, '<tool_call>{"name": "save", "path": "a.py"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "save", "arguments": "a.py"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "save", "arguments": {...}}</tool_call>'),
    ],
)
def test_a_call_with_no_plain_meaning_is_text(form, text):
    assert read_every_way(form, text) == Answer(text, [], False)


def properties(**schemas):
    return {"type": "object", "properties": schemas}


BY_KIND = [
    properties(kind={"const": "mail"}, zip=STRING),
    properties(kind={"enum": ["count"]}, zip={"type": "integer"}),
]


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        *(({word: [properties(id={}), properties(zip=STRING)]}, {"zip": "10115"})
          for word in ("oneOf", "anyOf", "allOf")),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": properties(zip=STRING, up={"$ref": "#"})}}, {"zip": "1"}),
        (properties(a={"anyOf": [STRING]}, zip={"$ref": "#/properties/a/anyOf/0"}), {"zip": "10115"}),
        (properties(zip={"allOf": [{"type": ["string", "integer"]}, STRING]}), {"zip": "10115"}),
        (properties(zip={"pattern": "^[0-9]+$"}, n={"type": "number"}), {"zip": "10115", "n": 3}),
        (properties(a={"enum": ["None", None]}, b={"enum": ["1", 2]}), {"a": "None", "b": "1"}),
        (properties(a={"enum": ["None", None]}, b={"enum": ["1", 2]}), {"a": None, "b": 2}),
        ({"additionalProperties": STRING}, {"zip": "10115", "ok": "true"}),
        ({"patternProperties": {"^z": STRING}}, {"zip": "10115"}),
        ({"if": {}, "then": properties(zip=STRING)}, {"zip": "10115"}),
        ({"oneOf": BY_KIND}, {"kind": "mail", "zip": "10115"}),
        ({"oneOf": BY_KIND}, {"zip": "10115", "kind": "mail"}),
        ({"oneOf": BY_KIND}, {"zip": 10115, "kind": "count"}),
        ({"anyOf": [{"$ref": "#"}] * 9}, {"zip": 10115}),
    ],
)  # fmt: skip
def test_the_schema_gives_an_argument_its_type_wherever_it_states_it(schema, arguments):
    for form in (QWEN, GLM):
        call = ("save", arguments)
        assert read_every_way(form, form.write(call), tools={"save": schema}) == called(call)


def count_steps(work):
    """Python's calls and returns, which unlike time do not depend on the machine."""
    steps = 0

    def step(*_):
        nonlocal steps
        steps += 1

    sys.setprofile(step)
    try:
        work()
    finally:
        sys.setprofile(None)
    return steps


@every_format
def test_the_work_grows_no_faster_than_the_text(form):
    begun = form.write(SAVE).partition("hi")[0]
    for unit in (*form.tags, form.write(SAVE) + "x", form.value_end + "".join(form.closers) + "x", " "):
        for start in ("", begun):
            short, long = (count_steps(lambda: read(form, [start, *[unit] * n])) for n in (20, 80))  # noqa: B023
            assert long < 5 * short, (start, unit)


def read_anything(data):
    if len(data) < 2:
        return
    form, text = list(FORMATS.values())[data[0] % len(FORMATS)], data[2:].decode(errors="replace")
    reasoning = list(Reasoning)[data[1] % 3]
    options = {"cut": bool(data[1] & 4), "stop": [None, "}", "</think>", "\n\n"][data[1] >> 3 & 3]}
    answer = read_every_way(form, text, random.Random(data), reasoning=reasoning, **options)
    assert all(name in TOOLS and isinstance(arguments, dict) for name, arguments in whole(answer))
    if not answer.calls and not options["stop"]:
        kept = "".join((answer.reasoning + answer.text).split())
        without_tags = "".join(text.split()).removeprefix("<think>").replace("</think>", "", 1)
        assert answer.text == text if reasoning is Reasoning.NONE else len(kept) >= len(without_tags)


@pytest.mark.slow
def test_no_text_breaks_a_parser_is_lost_or_depends_on_its_splits():
    call = ("save", {"text": "a\n", "line": 3, "more": {"a": [None]}, "zip": "1"})
    seeds = [
        bytes([index, mode]) + f"{start}{form.write(call, NOW)}".encode()
        for index, form in enumerate(FORMATS.values())
        for mode, start in enumerate(["", "<think>Hm.</think>So.", "Hm."])
    ]
    tokens = {tag.encode() for form in FORMATS.values() for tag in (*form.tags, "<think>", "</think>")}
    fuzz(read_anything, instrument=["kvrelay_router"], seeds=seeds, tokens=sorted(tokens), max_bytes=700)
