"""Which tokens a sequence may draw next, under its token mask, its bad words and its thinking budget."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay_core.request import SamplingParams, ThinkingBudget

_OTHER_TEXT = b"\0"  # stands for any token that cannot be part of a tag


class Rule(NamedTuple):
    """What holds for one draw, besides the token mask."""

    banned: Sequence[int]
    forced: int | None  # it overrides the mask and the bans


@dataclass(slots=True)
class _Suffix:
    """A node of a trie that is walked backwards from a sequence's last token."""

    banned: list[int] = field(default_factory=list)
    longer: dict[int, "_Suffix"] = field(default_factory=dict)


class _Thought(NamedTuple):
    """How far the reasoning has come. None stands for one that is over, or that the answer lacks."""

    is_open: bool
    text: bytes = b""  # its latest bytes, which may be the beginning of a tag
    num_tokens: int = 0
    num_forced: int = 0


class TokenRules:
    """Follows one sequence. The rules depend only on its emitted tokens, so any worker can take it over."""

    def __init__(self, params: SamplingParams) -> None:
        self._has_bans = bool(params.token_mask or params.bad_words)
        self._bad_words = _suffix_trie(params.bad_words)
        self._budget = budget = params.thinking_budget
        self._spellings = dict(budget.spellings) if budget else {}
        self._thought = _Thought(is_open=not budget.start_tag) if budget else None
        self._emitted: list[int] = []

    def __len__(self) -> int:
        """How many emitted tokens it has read."""
        return len(self._emitted)

    def extend(self, token_ids: Sequence[int]) -> None:
        self._emitted += token_ids
        for token_id in token_ids:
            if self._thought is None:
                break
            self._thought = self._after(self._thought, token_id)

    def may_apply_at(self, index: int) -> bool:
        """Whether the output's token at `index` may be restricted, whatever comes between."""
        return self._has_bans or bool(self._thought and self._budget and index >= self._budget.num_tokens)

    def upcoming(self, drafts: Sequence[int]) -> Iterator[Rule]:
        """The rule of the next draw, and then of the draw after each draft."""
        thought, budget = self._thought, self._budget
        for count in range(len(drafts) + 1):
            if count and thought:
                thought = self._after(thought, drafts[count - 1])
            is_spent = thought and budget and thought.is_open and thought.num_tokens >= budget.num_tokens
            forced = budget.end_token_ids[thought.num_forced] if is_spent and budget and thought else None
            yield Rule(self._banned_after(drafts[:count]), forced)

    def _banned_after(self, drafts: Sequence[int]) -> list[int]:
        banned: list[int] = []
        node = self._bad_words
        for token_ids in (drafts, self._emitted):
            for token_id in reversed(token_ids):
                if token_id not in node.longer:
                    return banned
                node = node.longer[token_id]
                banned += node.banned
        return banned

    def _after(self, thought: _Thought, token_id: int) -> _Thought | None:
        budget: ThinkingBudget | None = self._budget
        assert budget is not None
        text = thought.text + self._spellings.get(token_id, _OTHER_TEXT)
        if not thought.is_open:  # reasoning can only begin an answer
            text = text.lstrip()
            if text.startswith(budget.start_tag):
                return _Thought(is_open=True)
            return _Thought(is_open=False, text=text) if budget.start_tag.startswith(text) else None
        if budget.end_tag in text:
            return None
        was_forced = thought.num_tokens >= budget.num_tokens and (
            token_id == budget.end_token_ids[thought.num_forced]
        )
        num_forced = thought.num_forced + 1 if was_forced else 0
        if num_forced == len(budget.end_token_ids):
            return None
        return _Thought(True, text[-len(budget.end_tag) :], thought.num_tokens + 1, num_forced)


@functools.lru_cache(16)  # the sequences of one call come together
def _suffix_trie(words: tuple[tuple[int, ...], ...]) -> _Suffix:
    root = _Suffix()
    for *prefix, last in words:
        node = root
        for token_id in reversed(prefix):
            node = node.longer.setdefault(token_id, _Suffix())
        node.banned.append(last)
    return root
