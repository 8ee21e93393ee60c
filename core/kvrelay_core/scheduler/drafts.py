"""Chooses which steps verify drafts, and makes the drafts that come from the host."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TypeAlias

from kvrelay_core.config import Speculation
from kvrelay_core.draft_budget import DraftBudget
from kvrelay_core.request import EndReason, Goal
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.events import LaneTotals
from kvrelay_core.scheduler.output import KeptRun, ModelRunnerOutput, SchedulerOutput
from kvrelay_core.scheduler.sequence import SequenceState
from kvrelay_core.suffix.answers import RecentAnswers
from kvrelay_core.suffix.guesser import Guesser
from kvrelay_core.suffix.search import MIN_MATCH

# A larger step is bound by arithmetic, so that a draft costs as much as the token that it may save.
MAX_VERIFIED_TOKENS = 1024
# Every row of a verifying step computes as many tokens, whether or not it has drafts.
_MAX_ROWS_PER_DRAFTING_ROW = 4

# Searches are rationed, in tokens read, of which the host reads about 1,500 a microsecond. A step earns a
# little, more for each guess that holds, and a share of the contexts that its attention reads far slower.
_GUESS_CREDIT, _CONTEXT_SHARE, _MAX_CREDIT = 1 << 15, 1 / 4, 1 << 20
_SEARCH_OVERHEAD = 1 << 14
_FAILURES_PER_SKIPPED_STEP, _MAX_SKIPPED_STEPS = 4, 3
_STEPS_AFTER_REFUSAL = 256  # without a guess, once a right draft has not been accepted
_LEAST_MASKED_CONFIDENCE = 0.5
_PREFIX_STRIDE = 256  # tokens: shared prefixes are measured in these, a whole number of pages
_num_scheduled = attrgetter("num_scheduled")

# Gives a sequence pages for this many more tokens, if that takes none from another.
MakeRoom: TypeAlias = Callable[[SequenceState, int], bool]


class DraftPlanner:
    """Plans the drafts of a method that makes them on the device.

    `SequenceState.drafts` are those of the sequence's next step, because a grammar's masks are made for them
    as soon as its tokens come.
    """

    def __init__(self, config: SchedulerConfig, speculation: Speculation) -> None:
        self._config, self._speculation = config, speculation
        self._width = 1 + speculation.num_drafts
        self._max_rows = min(MAX_VERIFIED_TOKENS, config.max_step_tokens - 1) // self._width  # 1 for a chunk
        self._kept_runs: list[KeptRun] = []

    def plan(
        self, plan: SchedulerOutput, decodes: Sequence[SequenceState], has_chunks: bool, make_room: MakeRoom
    ) -> None:
        """Widens the step to verify drafts, if that should pay. Unverified drafts are replaced."""
        if not 0 < len(decodes) <= self._max_rows:
            return
        # The newest drafts are still on the device, but a sequence that had some is likely to be copying.
        if self._speculation.traits.always_drafts or _are_enough([own.drafts for own in decodes]):
            plan.decode_tokens = self._width
            if self._config.num_stages > 1:
                plan.drafts = [sequence.drafts for sequence in decodes]

    def record(
        self,
        plan: SchedulerOutput,
        decodes: Sequence[SequenceState],
        output: ModelRunnerOutput,
        lane: LaneTotals,
    ) -> None:
        """Takes back the positions of rejected drafts. It comes before the step's tokens are recorded."""
        if plan.decode_tokens > 1:
            verified = plan.drafts or [sequence.drafts for sequence in decodes]
            for sequence, token_ids, drafts in zip(decodes, output.token_ids, verified, strict=False):
                if sequence.will_continue and token_ids:
                    sequence.num_scheduled -= plan.decode_tokens - len(token_ids)
                    lane.drafted_tokens += len(drafts)
                    lane.accepted_tokens += len(token_ids) - 1
                    if self._config.num_stages > 1:
                        self._kept_runs.append(KeptRun(sequence.row, len(token_ids), sequence.num_scheduled))
        for sequence, drafts in zip(decodes, output.drafts, strict=False):
            sequence.drafts = drafts

    def take_kept_runs(self) -> list[KeptRun]:
        """What the earlier pipeline stages have yet to hear."""
        runs, self._kept_runs = self._kept_runs, []
        return runs

    def look_ahead(self, decodes: Sequence[SequenceState]) -> None:
        """Called once a step's tokens are recorded."""

    def remember(self, sequence: SequenceState) -> None:
        """Called as a sequence leaves the worker."""

    def forget(self) -> None:
        """Called when the cache is cleared."""


class SuffixPlanner(DraftPlanner):
    """Makes and plans suffix drafts. A step without any is the same as with speculation off.

    A step is planned before the last one's tokens have come. Its drafts are those that follow if these
    tokens are as guessed. If they are not, the drafts are merely wrong.
    """

    def __init__(self, config: SchedulerConfig, speculation: Speculation) -> None:
        super().__init__(config, speculation)
        self._budget = speculation.budget
        if self._budget is not None:
            self._max_rows = min(self._max_rows, self._budget.max_rows)
        self._step_credit = (self._budget or DraftBudget()).search_tokens
        self._answers = RecentAnswers()
        self._num_steps, self._credit = 0, float(_MAX_CREDIT)

    def plan(
        self, plan: SchedulerOutput, decodes: Sequence[SequenceState], has_chunks: bool, make_room: MakeRoom
    ) -> None:
        if not 0 < len(decodes) <= self._max_rows or (has_chunks and self._budget is not None):
            return
        num_context_tokens = sum(map(_num_scheduled, decodes))
        if not self._renew_guesses(decodes, num_context_tokens):
            return
        drafts, gains = zip(*map(self._draft, decodes), strict=True)
        if self._budget is None:
            pays = _are_enough(drafts)
        else:
            break_even = partial(self._budget.break_even, len(decodes), self._width, num_context_tokens)
            pays = (gain := sum(gains)) > break_even()
            if pays and self._budget.cascade_saving:
                pays = gain > break_even(_num_shared_tokens(decodes))
        if pays and all(self._can_verify(own) and make_room(own, self._width) for own in decodes):
            plan.decode_tokens, plan.drafts = self._width, list(drafts)
            for sequence, own in zip(decodes, drafts, strict=True):
                sequence.drafts = own

    def record(
        self,
        plan: SchedulerOutput,
        decodes: Sequence[SequenceState],
        output: ModelRunnerOutput,
        lane: LaneTotals,
    ) -> None:
        super().record(plan, decodes, output, lane)
        for sequence, drafts, token_ids in zip(decodes, plan.drafts, output.token_ids, strict=False):
            if sequence.drafts is drafts:  # or a later step has others
                sequence.drafts = ()
            # Its grammar is too slow to follow drafts, or cannot undo them. The guesser would never notice.
            if drafts and len(token_ids) == 1 and token_ids[0] == drafts[0]:
                guesser = _guesser_of(sequence)
                guesser.guess, guesser.next_search = "", self._num_steps + _STEPS_AFTER_REFUSAL

    def look_ahead(self, decodes: Sequence[SequenceState]) -> None:
        """A grammar's masks are made next, so without a step in flight its drafts must be chosen now."""
        for sequence in decodes if len(decodes) <= self._max_rows else ():
            if (guesser := sequence.guesser) and guesser.guess and _has_fixed_drafts(sequence):
                guesser.follow()
                # Each draft takes a mask, whether or not a step verifies it.
                is_likely = self._budget is None or guesser.confidence >= _LEAST_MASKED_CONFIDENCE
                sequence.drafts = self._guessed(sequence, guesser.guess, 0) if is_likely else ()

    def remember(self, sequence: SequenceState) -> None:
        num_tokens = len(sequence.token_ids) - sequence.num_prompt_tokens
        is_answer = sequence.end_reason in (EndReason.STOP, EndReason.LENGTH, EndReason.CANCELLED)
        # After the cache was cleared, or its pages were purged, a sequence publishes nothing.
        if is_answer and sequence.kv.publishes and num_tokens >= MIN_MATCH:
            self._answers.add(sequence.kv.keys.root, _guesser_of(sequence).answer())

    def forget(self) -> None:
        self._answers = RecentAnswers()

    def _renew_guesses(self, decodes: Sequence[SequenceState], num_context_tokens: int) -> bool:
        """Returns whether any sequence has a guess."""
        now = self._num_steps = self._num_steps + 1
        num_guesses, due = 0, []
        for sequence in decodes:
            guesser = sequence.guesser or _guesser_of(sequence)
            if guesser.guess:
                guesser.follow()
            if guesser.guess:
                num_guesses += 1
            elif guesser.next_search <= now:
                due.append(sequence)
        earned = self._step_credit + _GUESS_CREDIT * num_guesses + _CONTEXT_SHARE * num_context_tokens
        self._credit = min(self._credit + earned, _MAX_CREDIT)
        while due and self._credit > 0:
            due.remove(sequence := min(due, key=attrgetter("guesser.next_search")))
            guesser = _guesser_of(sequence)
            self._credit -= _SEARCH_OVERHEAD + guesser.search(self._answers.of(sequence.kv.keys.root))
            skipped = min(guesser.num_failures // _FAILURES_PER_SKIPPED_STEP, _MAX_SKIPPED_STEPS)
            guesser.next_search = now + 1 + skipped
            num_guesses += bool(guesser.guess)
        return num_guesses > 0

    def _draft(self, sequence: SequenceState) -> tuple[Sequence[int], float]:
        """Its drafts for the step, and how many of them should be accepted."""
        guesser, num_unseen = _guesser_of(sequence), 0
        if not guesser.guess:
            return (), 0.0
        if sequence.num_unscheduled <= 0:  # a step in flight draws a token, and one for each right draft
            num_unseen = 1
            for draft, guessed in zip(
                sequence.drafts[: -sequence.num_unscheduled], guesser.guess, strict=False
            ):
                if draft != ord(guessed):
                    break
                num_unseen += 1
        is_fixed = _has_fixed_drafts(sequence)
        drafts = sequence.drafts if is_fixed else self._guessed(sequence, guesser.guess, num_unseen)
        chance = guesser.confidence
        return drafts, chance ** (num_unseen + 1) * (1 - chance ** len(drafts)) / (1 - chance)

    def _guessed(self, sequence: SequenceState, guess: str, num_skipped: int) -> list[int]:
        """They stop short of the last token that it may draw."""
        if sequence.continuation.goal is not Goal.FINISH:
            return []
        end = min(num_skipped + self._width, sequence.final_length - len(sequence.token_ids)) - 1
        return list(map(ord, guess[num_skipped : max(end, 0)]))

    def _can_verify(self, sequence: SequenceState) -> bool:
        num_rows = self._budget.num_state_rows if self._budget else None
        fits = sequence.num_scheduled + self._width <= self._config.max_model_len
        return fits and (num_rows is None or sequence.row < num_rows)


def draft_planner(config: SchedulerConfig) -> DraftPlanner | None:
    if (speculation := config.speculation) is None:
        return None
    return (SuffixPlanner if speculation.traits.on_host else DraftPlanner)(config, speculation)


def _are_enough(drafts: Sequence[Sequence[int]]) -> bool:
    return sum(map(bool, drafts)) * _MAX_ROWS_PER_DRAFTING_ROW >= len(drafts)


def _num_shared_tokens(decodes: Sequence[SequenceState]) -> int:
    """The sum of each prompt's common prefix with the first one that begins like it."""
    firsts: dict[bytes, SequenceState] = {}
    return sum(
        _common_prefix(own, firsts.setdefault(own.kv.keys.last(_PREFIX_STRIDE), own))
        for own in decodes
        if own.num_prompt_tokens >= _PREFIX_STRIDE
    )


def _common_prefix(sequence: SequenceState, other: SequenceState) -> int:
    if sequence is other:
        return 0
    ours, theirs = sequence.kv.keys, other.kv.keys
    ends = range(_PREFIX_STRIDE, min(sequence.num_prompt_tokens, other.num_prompt_tokens) + 1, _PREFIX_STRIDE)
    return _PREFIX_STRIDE * bisect_left(ends, True, key=lambda end: ours.last(end) != theirs.last(end))


def _has_fixed_drafts(sequence: SequenceState) -> bool:
    """Whether the masks of its next step are made from tokens that have come already."""
    return sequence.continuation.params.grammar is not None and sequence.num_unscheduled > 0


def _guesser_of(sequence: SequenceState) -> Guesser:
    if sequence.guesser is None:
        sequence.guesser = Guesser(sequence.token_ids, sequence.num_prompt_tokens, sequence.stop_token_ids)
    return sequence.guesser
