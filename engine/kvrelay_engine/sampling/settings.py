"""Puts a sequence's parameters and history into the form that the kernels read."""

import hashlib
import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.scheduler.output import Admission
from kvrelay_kernels.sampling.tables import MAX_PENALTY_COUNT, SETTINGS

# Factors beyond this act no differently, and would become 0 or infinite in float32.
_LARGEST_FACTOR = 1e30


def encode_settings(admissions: list[Admission], vocab_size: int) -> NDArray[Any]:
    """A SETTINGS record for each admission."""
    records = [_settings_of(admission, vocab_size) for admission in admissions]
    return np.array([tuple(record[name] for name in SETTINGS.names or ()) for record in records], SETTINGS)


def _settings_of(admission: Admission, vocab_size: int) -> dict[str, float]:
    params = admission.params
    # Hashed, so that neighbouring seeds, choices and positions share no noise.
    key = hashlib.blake2b(struct.pack("<QQ", params.seed, admission.choice), digest_size=8).digest()
    key_low, key_high = struct.unpack("<II", key)
    greedy = params.temperature == 0 or params.top_k == 1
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
    """[3, distinct tokens]: the row, the id and the mark of each token that the sequence holds."""
    token_ids = np.asarray(admission.token_ids, np.int32)
    seen, inverse = np.unique(token_ids, return_inverse=True)
    emitted = np.bincount(inverse[admission.num_prompt_tokens :], minlength=len(seen))
    penalty_counts = np.minimum(emitted + 1, MAX_PENALTY_COUNT)
    return np.stack([np.full_like(seen, admission.row), seen, penalty_counts], dtype=np.int32)
