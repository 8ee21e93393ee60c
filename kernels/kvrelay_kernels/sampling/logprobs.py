"""A token's logprob and the likeliest alternatives, from the row's summary. No other logprob is computed."""

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.sampling.constants import (
    FLOAT32_MAX,
    GROUP_SIZE,
    INF,
    LOGPROB,
    LOGPROBS_WORDS,
    MIN_LOGPROB,
    NO_TOKEN,
    TOP_LOGPROBS,
    TOP_TOKEN_IDS,
)
from kvrelay_kernels.sampling.rows import load_raw, logits_of
from kvrelay_kernels.sampling.summaries import load_summary, summary_of


@triton.jit(
    do_not_specialize=["stride"], do_not_specialize_on_alignment=["out", "logits", "requests", "target_ids"]
)
def report_logprobs(
    out: tl.tensor,
    scratch: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    requests: tl.tensor,
    target_ids: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    request = tl.program_id(0)
    record = out + request * LOGPROBS_WORDS
    index = tl.load(requests + 2 * request)
    row = logits_of(logits, stride, index, ALIGNED)
    peaks, masses, peak = load_summary(summary_of(scratch, request, PADDED_GROUPS), VOCAB_SIZE, PADDED_GROUPS)
    if tl.abs(peak) == INF:
        _store_logprob(record + LOGPROB, tl.full((), MIN_LOGPROB, tl.float32))
        tl.store(record + TOP_TOKEN_IDS, NO_TOKEN)
        return
    log_total = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    _store_logprob(
        record + LOGPROB, load_raw(row, tl.load(target_ids + index), VOCAB_SIZE) - peak - log_total
    )

    # Take the best group's best token, and lower that group's peak to the best that it has left.
    last_value, last_id = tl.full((), INF, tl.float32), tl.full((), -1, tl.int32)
    for rank in range(tl.load(requests + 2 * request + 1)):
        group = tl.argmax(peaks, axis=0)
        token_ids = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
        values = tl.maximum(load_raw(row, token_ids, VOCAB_SIZE), -FLOAT32_MAX)  # -inf will mean taken
        left = (values < last_value) | ((values == last_value) & (token_ids > last_id))
        values = tl.where(left & (token_ids < VOCAB_SIZE), values, -INF)
        last_value, place = tl.max(values, axis=0, return_indices=True)
        last_id = group * GROUP_SIZE + place
        tl.store(record + TOP_TOKEN_IDS + rank, last_id)
        _store_logprob(record + TOP_LOGPROBS + rank, last_value - peak - log_total)
        runner_up = tl.max(tl.where(token_ids == last_id, -INF, values))
        peaks = tl.where(tl.arange(0, PADDED_GROUPS) == group, runner_up, peaks)


@triton.jit
def _store_logprob(word: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(word, tl.maximum(logprob, MIN_LOGPROB).to(tl.int32, bitcast=True))
