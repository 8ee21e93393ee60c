"""Biases, stop tokens and masks. They have no fixed size, so they go to the device with each step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.scheduler.output import Admission
from kvrelay_engine.sampling.masks import GrammarMasks
from kvrelay_kernels.sampling.tables import EDIT, EDIT_SPANS, num_words

Edits = NDArray[Any]  # EDIT records


def encode_edits(admission: Admission, vocab_size: int) -> Edits | None:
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
