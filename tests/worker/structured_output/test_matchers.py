"""The tokens that a grammar allows."""

import json
import random

import pytest
from llguidance import LLMatcher

from testing.checkpoints import (
    BOS_ID,
    EOS_ID,
    FIRST_PLAIN_ID,
    TOKENIZER_SIZE,
    TURN_END_ID,
    TURN_START_ID,
    build_tokenizer,
)
from testing.grammars import LocalMatchers, RejectedError

VOCAB_SIZE = TOKENIZER_SIZE + 70
END_IDS = {EOS_ID, TURN_START_ID, TURN_END_ID}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "犬", "🙂"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer()


def write_folder(folder, tokenizer, generation_end_ids=(TURN_END_ID, VOCAB_SIZE + 5)):
    """Each of the three sources names an end token that the others do not."""
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": TURN_START_ID}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generation_end_ids}))
    return folder


@pytest.fixture(scope="module")
def grammars(tmp_path_factory, tokenizer):
    return LocalMatchers(write_folder(tmp_path_factory.mktemp("model"), tokenizer), VOCAB_SIZE)


def start(grammars, schema, emitted=()):
    grammar = LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": r"[ \n]?"})
    return grammars.start(grammar, emitted)


def walk(grammars, seed):
    """A random document's tokens, and the choices that there were before each."""
    matcher, rng, emitted, choices = start(grammars, PERSON), random.Random(seed), [], []
    while not matcher.finished:
        choices.append(matcher.allowed())
        emitted.append(rng.choice(choices[-1]))
        matcher.advance(emitted[-1])
        assert matcher.error is None
    return emitted, choices


@pytest.mark.parametrize("seed", range(10))
def test_any_allowed_tokens_make_a_conforming_document(grammars, tokenizer, seed):
    emitted, choices = walk(grammars, seed)
    person = json.loads(tokenizer.decode(emitted))
    assert list(person) == ["name", "age", "pets"]
    assert len(person["name"]) <= 8
    assert 0 <= person["age"] <= 120
    assert set(person["pets"]) <= {"cat", "犬", "🙂"}
    assert all(FIRST_PLAIN_ID <= token_id < TOKENIZER_SIZE for ids in choices for token_id in ids)


def test_state_is_rebuilt_from_any_prefix_of_the_emitted_tokens(grammars):
    emitted, choices = walk(grammars, seed=1)
    for count, expected in enumerate(choices):
        matcher = start(grammars, PERSON, emitted[:count])
        assert (matcher.allowed(), matcher.finished) == (expected, False)
    matcher = start(grammars, PERSON, emitted)
    assert (set(matcher.allowed()), matcher.finished) == (END_IDS, True)


@pytest.mark.parametrize("seed", range(3))
def test_masks_follow_drafts_and_the_grammar_is_then_as_it_was(grammars, seed):
    emitted, choices = walk(grammars, seed)
    matcher = start(grammars, PERSON)
    for position, token_id in enumerate(emitted):
        right = [*emitted[position : position + 3], EOS_ID, EOS_ID][:3]
        cases = [(right, 4), ([], 1), ([token_id, BOS_ID, right[2]], 2), ([EOS_ID, *right[1:]], 1)]
        for drafts, num_masks in cases:
            matcher.advance(drafts=drafts)
            expected = [*choices[position : position + num_masks], [], [], []][:4]
            assert [matcher.allowed(count) for count in range(4)] == expected
            assert (matcher.finished, matcher.error) == (False, None)
        matcher.advance(token_id)
    assert matcher.finished


@pytest.mark.parametrize(
    "lark",
    [
        'start: "x" ("b" | "a" /[0-9]/ never)\nnever: never "x"',
        'start: "x" text "!"\ntext[stop="b"]: /[a-z0-9]*/',
    ],
    ids=["a dead end", "no rollback"],
)
def test_drafts_that_break_the_parser_do_not_fail_the_sequence(grammars, tokenizer, lark):
    x, *drafts = tokenizer.convert_tokens_to_ids(["x", "a", "1", "x"])
    matcher = grammars.start(LLMatcher.grammar_from_lark(lark), [x])
    before = matcher.allowed()
    for _ in range(2):
        matcher.advance(drafts=drafts)
        assert (matcher.error, matcher.allowed()) == (None, before)


def test_a_long_output_is_replayed(grammars, tokenizer):
    emitted = tokenizer.encode(json.dumps(list(range(1000))))
    assert not start(grammars, {"type": "array"}, emitted[:-1]).finished
    assert start(grammars, {"type": "array"}, emitted).finished


@pytest.mark.parametrize("end_id", sorted(END_IDS))
def test_every_end_token_ends_a_grammar_that_could_go_on(grammars, tokenizer, end_id):
    matcher = start(grammars, {"type": "integer"}, tokenizer.encode("12"))
    assert not matcher.finished
    assert {end_id, *tokenizer.encode("3")} <= set(matcher.allowed())
    assert BOS_ID not in matcher.allowed()
    matcher.advance(end_id)
    assert (matcher.finished, matcher.error) == (True, None)


def test_an_end_token_that_is_plain_text_cannot_cut_a_document(tmp_path, tokenizer, grammars):
    (newline,) = tokenizer.encode("\n")
    ends_at_newline = LocalMatchers(write_folder(tmp_path, tokenizer, newline), VOCAB_SIZE)
    opened, closed = tokenizer.encode("[1,"), tokenizer.encode("[1]")
    assert newline in start(grammars, {"type": "array"}, opened).allowed()
    assert newline not in start(ends_at_newline, {"type": "array"}, opened).allowed()
    assert newline in start(ends_at_newline, {"type": "array"}, closed).allowed()


@pytest.mark.parametrize("vocab_size", [TOKENIZER_SIZE - 64, TOKENIZER_SIZE, TOKENIZER_SIZE + 1])
def test_masks_are_as_wide_as_the_models_vocabulary(tmp_path, tokenizer, grammars, vocab_size):
    resized = LocalMatchers(write_folder(tmp_path, tokenizer), vocab_size)
    quote = tokenizer.encode('"')
    everything = start(grammars, {"type": "string"}, quote).allowed()
    expected = [token_id for token_id in everything if token_id < vocab_size]
    assert start(resized, {"type": "string"}, quote).allowed() == expected


def test_a_wrong_token_fails_only_its_own_matcher(grammars, tokenizer):
    broken, sound = start(grammars, PERSON), start(grammars, PERSON)
    before = sound.allowed()
    broken.advance(tokenizer.encode("x")[0])
    assert "cannot follow its grammar" in broken.error
    assert not broken.finished
    sound.advance()
    assert sound.allowed() == before
    assert set(broken.allowed()) == END_IDS
    assert sound.error is None


def test_a_dead_end_sets_the_error_instead_of_raising(grammars, tokenizer):
    grammar = LLMatcher.grammar_from_lark('start: "b" | "a" /[0-9]/ never\nnever: never "x"')
    matcher = grammars.start(grammar, tokenizer.encode("a"))
    matcher.advance(tokenizer.encode("1")[0])
    assert matcher.error is not None


@pytest.mark.parametrize(
    ("schema", "emitted", "message"),
    [
        ({"$ref": "#"}, [], "no text satisfies it"),
        ({"type": "string", "pattern": "("}, [], "cannot be used"),
        ({"type": "integer"}, [BOS_ID], "cannot follow"),
        ({"type": "integer"}, [VOCAB_SIZE - 1], "cannot follow"),
    ],
)
def test_what_cannot_work_is_refused(grammars, schema, emitted, message):
    with pytest.raises(RejectedError, match=message):
        start(grammars, schema, emitted)


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(RejectedError, match="cannot give structured output"):
        start(LocalMatchers(tmp_path, VOCAB_SIZE), PERSON)


@pytest.mark.parametrize("nested", [False, True])
def test_an_overridden_end_token_is_the_one_that_ends_a_grammar(tmp_path, tokenizer, nested):
    overrides = {"text_config": {"eos_token_id": [BOS_ID]}} if nested else {"eos_token_id": BOS_ID}
    overridden = LocalMatchers(write_folder(tmp_path, tokenizer), VOCAB_SIZE, overrides)
    matcher = start(overridden, {"type": "integer"}, tokenizer.encode("12"))
    assert set(matcher.allowed()) & {BOS_ID, *END_IDS} == {BOS_ID}
    matcher.advance(BOS_ID)
    assert matcher.finished
