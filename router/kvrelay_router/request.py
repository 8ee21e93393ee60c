"""Where the router's two halves meet: the fleet fills a request's id log, and the gateway renders it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvrelay_core.request import SamplingParams, TokenLogprobs
from kvrelay_router.errors import RequestError
from kvrelay_router.request_trace import RequestTrace

FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class ChoiceLog:
    """The committed tokens of one choice. It only ever grows."""

    token_ids: list[int] = field(default_factory=list)  # a final stop token included
    # Parallel to token_ids when logprobs were asked for; None for tokens that a resuming client supplied.
    logprobs: list[TokenLogprobs | None] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One prompt, validated and bounded."""

    id: str
    prompt_ids: Sequence[int]
    params: SamplingParams
    cache_salt: str = ""
    priority: int = 0


@dataclass(eq=False, slots=True)
class Generation:
    """A request's state. The fleet appends to it whatever the client's pace, and then calls `on_update`."""

    request: GenerationRequest
    choices: list[ChoiceLog]  # one per choice; a resumed request starts with tokens in them
    on_update: Callable[[], None]  # called on the event loop; must be quick and must not raise
    cached_tokens: int = 0  # of the prompt, as found by the first worker to see it
    # For prompt positions 1 and up, when asked for. Complete before the first token is committed.
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    error: RequestError | None = None  # final: nothing more will be appended
    trace: RequestTrace | None = None
