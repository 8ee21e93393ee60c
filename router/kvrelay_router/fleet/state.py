"""What the fleet knows about a request: its choices, and the attempts that workers make at them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from kvrelay_core.request import Goal
from kvrelay_router.request import ChoiceLog, FinishReason, Generation

if TYPE_CHECKING:
    from kvrelay_router.fleet.worker import Worker

Pairing: TypeAlias = frozenset[tuple[str, str]]  # the settings that two workers must share

# A choice that was on this many workers as they died, with no headway in between, runs alone.
DEATHS_TO_SUSPECT = 2


@dataclass(eq=False, slots=True)
class Request:
    generation: Generation
    admitted_ns: int
    num_prompt_tokens: int
    stop_token_ids: frozenset[int]
    choices: dict[int, Choice] = field(default_factory=dict)  # the unfinished ones, by index
    held_back: list[Choice] = field(default_factory=list)  # until the first choice has computed the prompt
    prompt_holder: Worker | None = None  # the worker on which it did
    pairing: Pairing | None = None  # fixed by the first output, so that no answer comes from two models
    cache_was_counted: bool = False

    @property
    def needs_prompt_logprobs(self) -> bool:
        wanted = self.generation.request.params.prompt_logprobs is not None
        return wanted and len(self.generation.prompt_logprobs) < self.num_prompt_tokens - 1


@dataclass(frozen=True, slots=True)
class Lease:
    worker: Worker
    handle: int
    num_tokens: int


@dataclass(eq=False, slots=True)
class Choice:
    request: Request
    index: int
    log: ChoiceLog
    rank: tuple[int, int, int]  # lower goes first; no two are equal
    cache_salt: str
    attempt: Attempt | None = None  # the only one whose tokens count
    target: Worker | None = None  # keeps a place for it, for when the attempt hands it off
    prefetch: Attempt | None = None  # on the target
    lease: Lease | None = None
    holders: dict[str, int] = field(default_factory=dict)  # by boot id: leading tokens whose KV is there
    deaths: list[Worker] = field(default_factory=list)  # those that it may have caused
    cleared_at: int = 0  # the length at which those are no longer held against it
    interrupted_s: float | None = None  # when it lost its worker, until its next token
    was_non_finite: bool = False

    @property
    def length(self) -> int:
        return self.request.num_prompt_tokens + len(self.log.token_ids)

    @property
    def max_length(self) -> int:
        return self.request.num_prompt_tokens + self.request.generation.request.params.max_tokens

    @property
    def is_suspect(self) -> bool:
        return len(self.deaths) >= DEATHS_TO_SUSPECT

    @property
    def is_open(self) -> bool:
        return self.index in self.request.choices

    def token_ids(self) -> list[int]:
        return [*self.request.generation.request.prompt_ids, *self.log.token_ids]

    def finish_reason(self) -> FinishReason | None:
        """What the committed tokens say by themselves. Only a worker knows when a grammar is complete."""
        if self.log.token_ids and self.log.token_ids[-1] in self.request.stop_token_ids:
            return "stop"
        return "length" if self.length >= self.max_length else None


@dataclass(eq=False, slots=True)
class Attempt:
    """One Start, until it ends or the router gives up on it."""

    handle: int
    worker: Worker
    choice: Choice
    goal: Goal
    num_tokens: int  # that it started with
    backlog_tokens: int  # that it is thought to have left to prefill
    position: int  # of the next token
    watch_position: int  # a token from here on needs more than appending
    alone: bool = False
    admitted: bool = False
    emitted: bool = False
    handing_off: bool = False
    num_prefilled: int = 0

    @property
    def num_computed(self) -> int:
        """Leading tokens whose KV the worker is known to have."""
        return self.position - 1 if self.position > self.num_tokens else self.num_prefilled
