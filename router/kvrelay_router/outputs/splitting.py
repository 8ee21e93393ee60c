"""Cuts a long text into parts that tokenise as they would together, so that several cores can share it."""

import json
import os
import re
from typing import Any

_MIN_PART_CHARS = 2048
_MAX_PARTS = 8
_CHECKED_CHARS = 48  # on each side of a cut
_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])")
_SPANS_WORDS = re.compile(r"[A-Za-z][ Ġ▁]")  # the last two are how vocabularies spell a space


class Splitter:
    """A cut falls before a space between two letters, and only if no token of the vocabulary can span one.

    What is left to go wrong is local: a tokenizer may treat the start or the end of a text specially. So
    the text around each cut is tokenised both ways.
    """

    def __init__(self, backend: Any) -> None:
        """`backend` is a tokenizers.Tokenizer."""
        self._backend = backend
        self._max_parts = min(len(os.sched_getaffinity(0)), _MAX_PARTS) if _keeps_words_apart(backend) else 1

    def split(self, text: str) -> list[str]:
        num_parts = min(len(text) // _MIN_PART_CHARS, self._max_parts)
        parts, start = [], 0
        for index in range(1, num_parts):
            target = len(text) * index // num_parts
            space = _BETWEEN_WORDS.search(text, target, target + _MIN_PART_CHARS // 2)
            if space and self._is_clean(text, space.start()):
                parts.append(text[start : space.start()])
                start = space.start()
        return [*parts, text[start:]]

    def _is_clean(self, text: str, cut: int) -> bool:
        left, right = text[cut - _CHECKED_CHARS : cut], text[cut : cut + _CHECKED_CHARS]
        return self._ids(left + right) == self._ids(left) + self._ids(right)

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids


def _keeps_words_apart(backend: Any) -> bool:
    """Only byte-level BPE: its pre-tokenisers split by a pattern, whatever came before the previous word."""
    state = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else {}
    kinds = {step.get("type") for step in state.get("pretokenizers", [state])}
    return (
        type(backend.model).__name__ == "BPE"
        and {"ByteLevel"} <= kinds <= {"ByteLevel", "Split", "Digits"}
        and not _SPANS_WORDS.search("\n".join(backend.get_vocab()))
    )
