"""Detokenising and stop strings, against the tokenizers library and plain string search."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from kvrelay_router.outputs.detokenizer import Detokenizer, StopStrings
from kvrelay_router.tokenizer import Tokenizer as RouterTokenizer
from kvrelay_router.vocabulary import Vocabulary
from testing.checkpoints import TOKENIZER_SIZE

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def detokenize(vocabulary, token_ids, **options):
    detokenizer = Detokenizer(vocabulary.spellings(), **options)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()


@pytest.fixture(scope="module")
def tokenizer(folder):
    return RouterTokenizer(folder)


@quick
@given(token_ids=st.lists(st.integers(0, TOKENIZER_SIZE + 7), max_size=30))
def test_any_byte_level_ids_decode_as_the_tokenizer_does(tokenizer, token_ids):
    assert detokenize(tokenizer.vocabulary, token_ids) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("has_byte_fallback", [True, False])
def test_sentencepiece_keeps_spaces_between_tokens(has_byte_fallback):
    tokens = ["▁Hello", "▁", "▁world", "!", "<0xE2>", "<0x98>", "<0x83>"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps) if has_byte_fallback else decoders.Metaspace()
    vocabulary, token_ids = Vocabulary(backend), [0, 1, 2, 4, 5, 6, 3]
    assert vocabulary.drops_leading_space
    assert detokenize(vocabulary, token_ids, drop_leading_space=True) == backend.decode(token_ids)
    assert detokenize(vocabulary, token_ids) == " " + backend.decode(token_ids)  # it continues a prompt


@quick
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5), min_size=1))
def test_a_text_is_cut_at_the_first_stop_string_to_be_completed(parts, stops):
    text = "".join(parts)
    matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    cutter, sent = StopStrings(stops, include=False), ""
    for part in parts:
        if not cutter.found:
            sent += cutter.push(part)
    assert bool(cutter.found) == bool(matches)
    assert sent + cutter.push("", last=True) == (text[: min(matches)[1]] if matches else text)
