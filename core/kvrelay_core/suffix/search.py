"""Finds the longest suffix of a sequence in earlier text.

Text is a `str` with a character for each token. `str.rfind` scans over a billion tokens a second, so
nothing is indexed, and a request that never repeats itself costs next to nothing.
"""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# In tokens. What follows a shorter match is seldom the same twice, and a longer one is hardly a better one.
MIN_MATCH, MAX_MATCH = 3, 32
MAX_VOCAB_SIZE = 0x10FFFF
END = chr(MAX_VOCAB_SIZE)  # of an answer; no token has this id
# Bounds the work in one text, where many answers may end with the suffix.
_MAX_TRIES = 2 * MAX_MATCH


class Match(NamedTuple):
    text: str
    end: int  # the index of the token that followed
    length: int


def as_text(token_ids: Sequence[int]) -> str:
    # Decoding UTF-32 would call an error handler for each id among the surrogates, which is 30 times slower.
    characters = array("I", token_ids)
    return ctypes.wstring_at(*characters.buffer_info())


def longest_match(suffix: str, texts: Iterable[str]) -> Match | None:
    """The place that ends with most of `suffix` and goes on. Of equals, the first text's latest wins."""
    best, wanted = None, MIN_MATCH
    for text in texts:
        before = len(text) - 1
        for _ in range(_MAX_TRIES):
            if wanted > len(suffix):
                return best
            start = text.rfind(suffix[-wanted:], 0, before)
            if start < 0:
                break
            end = start + wanted
            before = end - 1
            if text[end] != END:
                while wanted < min(len(suffix), end) and text[end - wanted - 1] == suffix[-wanted - 1]:
                    wanted += 1
                best, wanted = Match(text, end, wanted), wanted + 1
    return best
