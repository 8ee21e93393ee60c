"""Encodes sampling parameters, token histories and grammar masks in the form that the kernels read."""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.scheduler.output import Admission
from kvrelay_kernels.sampling.tables import EDIT, EDIT_SPANS, MAX_PENALTY_COUNT, SETTINGS, num_words

# Factors beyond this act no differently, and would become 0 or infinite in float32.
_LARGEST_FACTOR = 1e30
Edits = NDArray[Any]  # EDIT records


@dataclass(frozen=True, slots=True)
class GrammarMasks:
    """The tokens that grammars allow in a step."""

    # Into the step's draws: SchedulerOutput.decode_tokens for each decode row, then the chunks'.
    indices: list[int]
    # [len(indices), ceil(vocab_size / 32)]: token t is allowed if bit t % 32 of word t // 32 is set.
    bitmask: NDArray[np.int32]


def encode_settings(admissions: list[Admission], vocab_size: int) -> NDArray[Any]:
    """A SETTINGS record for each admission."""
    records = [_settings_of(admission, vocab_size) for admission in admissions]
    return np.array([tuple(record[name] for name in SETTINGS.names or ()) for record in records], SETTINGS)


def _settings_of(admission: Admission, vocab_size: int) -> dict[str, float]:
    params = admission.params
    # Hashed, so that neighbouring seeds, choices and positions share no noise.
    key = hashlib.blake2b(struct.pack("<QQ", params.seed, admission.choice), digest_size=8).digest()
    key_low, key_high = struct.unpack("<II", key)
    # Processed logprobs must show what top-k left out.
    greedy = params.temperature == 0 or (params.top_k == 1 and params.logprobs_mode.startswith("raw"))
    temperature = _bounded(params.temperature)
    top_k = params.top_k if params.top_k < vocab_size else 0
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    return {
        "key_low": key_low,
        "key_high": key_high,
        "scale": 0 if greedy else math.log2(math.e) / temperature,
        "truncated": not greedy and (params.min_p > 0 or top_k > 0 or params.top_p < 1),
        "min_p_gap": -temperature * math.log(params.min_p) if params.min_p > 0 else math.inf,
        "top_k": top_k,
        "top_p": params.top_p,
        "penalised": penalties != (1, 0, 0),
        "repetition_penalty": _bounded(params.repetition_penalty),
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
        "first_stop_position": min(admission.num_prompt_tokens + params.min_tokens, 2**31 - 1),
    }


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)


def encode_penalty_counts(admission: Admission) -> NDArray[np.int32]:
    """[3, distinct tokens]: the row, the id and the penalty count of each token that the sequence holds."""
    token_ids = np.asarray(admission.token_ids, np.int32)
    seen, inverse = np.unique(token_ids, return_inverse=True)
    emitted = np.bincount(inverse[admission.num_prompt_tokens :], minlength=len(seen))
    penalty_counts = np.minimum(emitted + 1, MAX_PENALTY_COUNT)
    return np.stack([np.full_like(seen, admission.row), seen, penalty_counts], dtype=np.int32)


def encode_edits(admission: Admission, vocab_size: int) -> Edits | None:
    """A row's biases and banned stop tokens. They have no fixed size, so they are sent with each step."""
    params = admission.params
    num_emitted = len(admission.token_ids) - admission.num_prompt_tokens
    stops = set(params.stop_token_ids) if num_emitted < params.min_tokens else set()
    # A config may name an end token that the model cannot produce.
    stops = {token_id for token_id in stops if token_id < vocab_size}
    if len(stops) == vocab_size:
        stops.clear()
    if not stops and not params.logit_bias:
        return None
    biases = dict(params.logit_bias)
    return np.array([(t, biases.get(t, 0.0), t in stops) for t in sorted(stops | biases.keys())], EDIT)


def pack_edits(
    rows: Sequence[int], edits_by_row: Mapping[int, Edits], masks: GrammarMasks | None, vocab_size: int
) -> list[NDArray[Any]]:
    """The parts of `Draw.edits`, in order."""
    spans = np.zeros(len(rows), EDIT_SPANS)
    parts: list[NDArray[Any]] = [spans]
    end = len(rows) * num_words(EDIT_SPANS)
    edits_by_index = {index: edits_by_row[row] for index, row in enumerate(rows) if row in edits_by_row}
    if masks is not None and masks.indices:
        assert masks.bitmask.shape == (len(masks.indices), -(-vocab_size // 32))
        spans["mask_start"][masks.indices] = end + masks.bitmask.shape[1] * np.arange(len(masks.indices))
        parts.append(masks.bitmask)
        end += masks.bitmask.size
        for index, mask in zip(masks.indices, masks.bitmask, strict=True):
            if index in edits_by_index:
                edits_by_index[index] = _yield_to_grammar(edits_by_index[index], mask, vocab_size)
    if edits_by_index:
        indices = list(edits_by_index)
        counts = np.array([len(edits) for edits in edits_by_index.values()])
        spans["num_edits"][indices] = counts
        spans["edits_start"][indices] = end + (np.cumsum(counts) - counts) * num_words(EDIT)
        parts += edits_by_index.values()
    return parts


def _yield_to_grammar(edits: Edits, mask: NDArray[np.int32], vocab_size: int) -> Edits:
    """Lift the ban on stop tokens if the grammar allows nothing else."""
    stops = edits["token_id"][edits["is_stop"] != 0]
    if np.count_nonzero(mask) > len(stops) + 1:  # the last word may hold only bits past the vocabulary
        return edits
    allowed = np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little")
    allowed[stops] = 0
    if allowed.any():
        return edits
    lifted = edits.copy()
    lifted["is_stop"] = 0
    return lifted
