"""Sampling in numpy, a row at a time: the CPU path, and the definition that the Triton kernels follow."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.sampling.tables import (
    EDIT,
    EDIT_SPANS,
    FLOAT32_MAX,
    GROUP_SIZE,
    LOGPROBS,
    MAX_PENALTY_COUNT,
    MIN_LOGPROB,
    NO_TOKEN,
    SETTINGS,
    Draw,
    num_groups,
    num_words,
)

Floats = NDArray[np.float32]
Bits = NDArray[np.uint32]
PenaltyCounts = NDArray[np.int16]

# The multipliers of MurmurHash3's finaliser.
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35
LARGEST_UNIFORM = 1 - 2.0**-24


def _mix(bits: Bits) -> Bits:
    bits = bits.copy()
    bits ^= bits >> 16
    bits *= MIX_FIRST
    bits ^= bits >> 13
    bits *= MIX_SECOND
    bits ^= bits >> 16
    return bits


def random_bits(key_low: Bits, key_high: Bits, positions: Bits, count: int) -> tuple[Bits, Bits]:
    """[len(positions), count] twice: the high and low halves of 64 random bits."""
    stirred = _mix(key_low + _mix(positions))
    outer_key = _mix(key_high ^ stirred)
    inner_key = _mix(stirred + outer_key)
    low = _mix(np.arange(count, dtype=np.uint32) + inner_key[:, None])
    return _mix(low ^ outer_key[:, None]), low


def gumbel_noise(high: Bits, low: Bits) -> Floats:
    """Gumbel noise in base 2.

    An unlikely token wins only with large noise. That comes from uniforms near 0, where float32 keeps all
    64 bits' worth of range; near 1 it would resolve no probability under 6e-8.
    """
    uniform = (low.astype(np.float32) * 2.0**-32 + high.astype(np.float32)) * 2.0**-32
    return -np.log2(-np.log1p(-np.clip(uniform, 2.0**-65, LARGEST_UNIFORM)))


def adjust(
    logits: Floats,
    settings: Any,
    position: int,
    penalty_counts: PenaltyCounts,
    spans: Any,
    words: NDArray[np.int32],
) -> Floats:
    """Apply the bias, the ban on stop tokens, the penalties and the mask."""
    logits = logits.copy()
    if spans["num_edits"]:
        edits = words[spans["edits_start"] :][: spans["num_edits"] * num_words(EDIT)].view(EDIT)
        logits[edits["token_id"]] += edits["bias"]
        if position < settings["first_stop_position"]:
            logits[edits["token_id"][edits["is_stop"] != 0]] = -np.inf
    if settings["penalised"]:
        seen = np.flatnonzero((penalty_counts > 0) & (logits > -np.inf))
        values, emitted = logits[seen], penalty_counts[seen].astype(np.float32) - 1
        repetition = settings["repetition_penalty"]
        values = np.where(values > 0, values / repetition, values * repetition)
        values -= settings["frequency_penalty"] * emitted + settings["presence_penalty"] * (emitted > 0)
        logits[seen] = np.clip(values, -FLOAT32_MAX, FLOAT32_MAX)
    if spans["mask_start"]:
        mask = words[spans["mask_start"] :].view(np.uint8)
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(np.bool_)
        logits = np.where(allowed, logits, -np.inf)
    return logits


def truncate(logits: Floats, settings: Any) -> NDArray[np.intp]:
    """The ids that survive min-p, then top-k, then top-p, each over what the one before it left.

    Top-k keeps every token that ties with the k-th. Top-p keeps only as many tied tokens as it needs,
    lowest ids first, so that a tiny top-p is greedy.
    """
    peak = logits.max()
    kept = np.flatnonzero(logits >= max(peak - settings["min_p_gap"], -FLOAT32_MAX))
    values = logits[kept]
    if 0 < (top_k := int(settings["top_k"])) < len(kept):
        kept = kept[values >= np.partition(values, -top_k)[-top_k]]
        values = logits[kept]
    if settings["top_p"] < 1:
        descending = -np.sort(-values)
        mass = np.cumsum(np.exp2((descending - peak) * settings["scale"]), dtype=np.float64)
        last = int(np.searchsorted(mass, settings["top_p"] * mass[-1]))
        chosen = values > descending[last]
        chosen[np.flatnonzero(values == descending[last])[: last + 1 - np.count_nonzero(chosen)]] = True
        kept = kept[chosen]
    return kept


def _pick(logits: Floats, settings: Any, noise: Floats) -> int:
    """`noise` has a value for each place in a group, then one for each group."""
    best = int(logits.argmax())
    if (peak := logits[best]) == -np.inf:
        return NO_TOKEN
    if settings["scale"] == 0:
        return best
    kept = truncate(logits, settings) if settings["truncated"] else slice(None)
    weights = logits[kept] - peak
    weights *= settings["scale"] * math.log(2)
    np.exp(weights, out=weights)  # numpy's exp2 is vectorised on fewer processors
    if settings["truncated"]:
        weights, kept_weights = np.zeros_like(logits), weights
        weights[kept] = kept_weights
    masses = np.add.reduceat(weights, np.arange(0, len(weights), GROUP_SIZE))
    start = GROUP_SIZE * int((np.log2(masses) + noise[GROUP_SIZE:]).argmax())
    members = weights[start : start + GROUP_SIZE]
    return start + int((np.log2(members) + noise[: len(members)]).argmax())


def _count(penalty_counts: PenaltyCounts | Tensor, token_id: int) -> None:
    penalty_counts[token_id] = min(max(int(penalty_counts[token_id]), 1) + 1, MAX_PENALTY_COUNT)


def _assumed_penalty_counts(draw: Draw, index: int) -> PenaltyCounts:
    penalty_counts: PenaltyCounts = draw.penalty_counts[int(draw.rows[index])].cpu().numpy().copy()
    while (draft := int(draw.drafts[index])) >= 0:
        _count(penalty_counts, draft)
        index -= 1
    return penalty_counts


@np.errstate(over="ignore", divide="ignore")
def draw_tokens(draw: Draw, out: Tensor) -> None:
    count, vocab_size = draw.logits.shape
    rows, positions = draw.rows.tolist(), draw.positions.tolist()
    all_settings = draw.settings.cpu().numpy().view(SETTINGS)[rows, 0]
    words = draw.edits.cpu().numpy()
    all_spans = words[: count * num_words(EDIT_SPANS)].view(EDIT_SPANS)
    keys = (all_settings["key_low"], all_settings["key_high"], np.array(positions, np.uint32))
    noise = gumbel_noise(*random_bits(*keys, GROUP_SIZE + num_groups(vocab_size)))
    token_ids = [NO_TOKEN] * count
    for index, (row, position, settings) in enumerate(zip(rows, positions, all_settings, strict=True)):
        logits = draw.logits[index].float().cpu().numpy()
        if not math.isfinite(logits.max()):
            continue
        if draw.any_adjusted:
            penalty_counts = (
                _assumed_penalty_counts(draw, index) if settings["penalised"] else np.empty(0, np.int16)
            )
            logits = adjust(logits, settings, position, penalty_counts, all_spans[index], words)
        token_id = token_ids[index] = _pick(logits, settings, noise[index])
        if draw.is_final and settings["penalised"] and token_id != NO_TOKEN:
            _count(draw.penalty_counts[row], token_id)
    out[: 2 * count] = out.new_tensor([max(token_id, 0) for token_id in token_ids] + token_ids)


@np.errstate(over="ignore", invalid="ignore")
def processed_logits(draw: Draw, scratch: Tensor | None, indices: Tensor) -> Tensor:
    all_settings, words = draw.settings.cpu().numpy().view(SETTINGS)[:, 0], draw.edits.cpu().numpy()
    all_spans = words[: len(draw.logits) * num_words(EDIT_SPANS)].view(EDIT_SPANS)
    out = np.full((len(indices), draw.logits.shape[1]), -np.inf, np.float32)
    for values, index in zip(out, indices.tolist(), strict=True):
        settings, position = all_settings[int(draw.rows[index])], int(draw.positions[index])
        logits, penalty_counts = (
            draw.logits[index].float().cpu().numpy(),
            _assumed_penalty_counts(draw, index),
        )
        logits = adjust(logits, settings, position, penalty_counts, all_spans[index], words)
        if math.isfinite(logits.max()):
            kept = truncate(logits, settings) if settings["truncated"] else slice(None)
            values[kept] = logits[kept] * (settings["scale"] * math.log(2) or 1)
    return draw.settings.new_tensor(out, dtype=torch.float32)


def verify_drafts(draw: Draw, emitted: Tensor) -> None:
    penalised = draw.settings.cpu().numpy().view(SETTINGS)["penalised"][:, 0]
    token_ids = emitted.tolist()
    for index, (row, draft) in enumerate(zip(draw.rows.tolist(), draw.drafts.tolist(), strict=True)):
        if draft not in (NO_TOKEN, token_ids[index - 1]):
            token_ids[index] = NO_TOKEN
        if penalised[row] and token_ids[index] != NO_TOKEN:
            _count(draw.penalty_counts[row], token_ids[index])
    emitted.copy_(emitted.new_tensor(token_ids))


@np.errstate(over="ignore")
def compute_logprobs(logits: Tensor, requests: Tensor, target_ids: Tensor, out: Tensor) -> None:
    records = np.zeros(len(requests), LOGPROBS)
    records["logprob"], records["top_token_ids"] = MIN_LOGPROB, NO_TOKEN
    targets = target_ids.tolist()
    for record, (index, num_top) in zip(records, requests.tolist(), strict=True):
        row = logits[index].float().cpu().numpy()
        if not math.isfinite(peak := row.max()):
            continue
        log_total = np.log(np.exp(row - peak).sum())
        record["logprob"] = max(row[targets[index]] - peak - log_total, MIN_LOGPROB)
        if num_top:
            candidates = np.flatnonzero(row >= np.partition(row, -num_top)[-num_top])
            top = candidates[np.argsort(-row[candidates], kind="stable")[:num_top]]
            record["top_token_ids"][:num_top] = top
            record["top_logprobs"][:num_top] = np.maximum(row[top] - peak - log_total, MIN_LOGPROB)
    out.copy_(out.new_tensor(records.view(np.int32)))
