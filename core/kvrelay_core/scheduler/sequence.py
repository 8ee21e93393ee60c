"""A worker's view of one attempt at a sequence."""

from collections.abc import Sequence
from typing import TypeAlias

from kvrelay_core.kv_cache.keys import KeyChain, PageKey
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_core.request import Continuation, EndReason, Goal
from kvrelay_core.scheduler.events import Events, LaneTotals, SequenceId, Stage, StageChange

NO_ROW = -1

Seniority: TypeAlias = tuple[int, int, int]  # lower is older


class SequenceState:
    def __init__(
        self,
        id: SequenceId,
        continuation: Continuation,
        root: PageKey,
        page_size: int,
        lane: LaneTotals,
        key_lookahead: int = 0,
    ) -> None:
        params = continuation.params
        self.id = id
        self.continuation = continuation
        self.rank = (continuation.priority, continuation.admitted_ns, id)  # lower goes first
        self.lane = lane
        self.token_ids = list(continuation.token_ids)
        self.keys = KeyChain(root, self.token_ids, page_size, key_lookahead)
        self.num_prompt_tokens = continuation.num_prompt_tokens
        self.stop_token_ids = frozenset(params.stop_token_ids)
        self.max_length = continuation.num_prompt_tokens + params.max_tokens
        self.final_length = {  # the length at which this attempt is over
            Goal.FINISH: self.max_length,
            Goal.HAND_OFF: len(self.token_ids) + 1,
            Goal.PREFETCH: len(self.token_ids),
        }[continuation.goal]

        self.hints = continuation.hints
        self.may_load = True  # cleared by a failed load, so that the next try computes instead
        self.awaited_key: PageKey | None = None  # the last of its pages that another will soon publish
        self.num_received = self.num_restored = 0  # tokens loaded since its stage was last reported
        self.num_cached: int | None = None  # tokens found at first admission
        # Leading prompt tokens whose successor's logprob was reported, or is not wanted.
        self.num_scored = 0 if params.prompt_logprobs is not None else continuation.num_prompt_tokens

        self.row = NO_ROW
        self.pages: list[PageId] = []
        self.publishes = True  # false once its pages may derive from KV that was dropped
        self.num_published = 0  # pages
        self.num_computed = 0  # tokens with KV on the device
        self.num_scheduled = 0  # the same once the steps in flight have ended, if they reject no draft
        self.num_snapshotted = 0  # tokens behind its latest snapshot
        self.num_shared = 0  # leading tokens whose pages were cached, be there a snapshot or not
        self.decoding = False  # the device knows the next token to compute
        self.drafts: Sequence[int] = ()  # what its row held after the last step that has ended
        self.steps_in_flight = 0

        # A leaving sequence gets no new work. With no end reason, it is being preempted.
        self.leaving = False
        self.end_reason: EndReason | None = None
        self.end_message = ""

    def report_stage(self, stage: Stage | None, events: Events) -> None:
        if self.continuation.traceparent:
            loaded = self.num_received, self.num_restored
            events.stages.append(StageChange(self.id, stage, self.num_computed, *loaded))
            self.num_received = self.num_restored = 0

    @property
    def seniority(self) -> Seniority:
        """Like its rank, but the same on every worker and for every attempt."""
        return self.continuation.priority, self.continuation.admitted_ns, self.continuation.choice

    @property
    def is_prefetch(self) -> bool:
        return self.continuation.goal is Goal.PREFETCH

    @property
    def num_keyed(self) -> int:
        """Leading tokens whose pages can be named already."""
        return len(self.token_ids) - self.keys.lookahead

    @property
    def num_unscheduled(self) -> int:
        """Known tokens that no step has taken yet."""
        return len(self.token_ids) - self.num_scheduled

    @property
    def can_decode(self) -> bool:
        """Computing the token at num_scheduled draws the one after it, which must still be wanted."""
        return self.decoding and self.num_scheduled + 1 < self.final_length

    @property
    def is_scoring(self) -> bool:
        return self.num_scored < self.num_prompt_tokens - 1

    @property
    def will_continue(self) -> bool:
        """Whether tokens still in flight count, and its KV will be wanted again, here or on a peer."""
        return self.end_reason is None or self.end_reason is EndReason.HANDED_OFF
