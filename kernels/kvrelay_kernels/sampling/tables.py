"""The records that the sampling kernels read and write.

Records are made of 32-bit words, so a table of them travels and lives on the device as one int32 tensor.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from kvrelay_core.request import MAX_TOP_LOGPROBS

NO_TOKEN = -1
NO_DRAFT = -2  # stands in for a draft, and is never accepted
MIN_LOGPROB = -9999.0  # stands for anything lower, since JSON has no infinity
FLOAT32_MAX = float(np.finfo(np.float32).max)

# A draw picks one group of this many neighbouring ids by the groups' total weights, then a token in it.
# That is the same distribution as a draw over all tokens, for a few hundred noise values and not one a token.
GROUP_SIZE = 256

# A token's mark is 0 if it is unseen, and otherwise 1 + the number of times it was emitted, up to this.
MAX_PENALTY_COUNT = int(np.iinfo(np.int16).max)

SETTINGS = np.dtype(
    [
        ("key_low", np.uint32),  # the two halves of a hash of the seed and the choice
        ("key_high", np.uint32),
        ("scale", np.float32),  # a token's weight is 2 ** (scale * logit); 0 means greedy
        ("truncated", np.int32),  # whether any of the next three applies
        ("min_p_gap", np.float32),  # tokens further than this below the best logit are dropped
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("penalised", np.int32),  # whether any of the next three applies
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("first_stop_position", np.int32),  # stop tokens are banned before this position
    ]
)

# Where a row's variable-sized inputs lie in `Draw.edits`, in words from its start.
EDIT_SPANS = np.dtype(
    [
        ("edits_start", np.int32),
        ("num_edits", np.int32),
        ("mask_start", np.int32),  # one bit a token, set if it is allowed; 0 means that there is no mask
    ]
)

# A row's edits are sorted by token id.
EDIT = np.dtype([("token_id", np.int32), ("bias", np.float32), ("is_stop", np.int32)])

# A row that is not finite gets MIN_LOGPROB, and NO_TOKEN for its alternatives.
LOGPROBS = np.dtype(
    [
        ("logprob", np.float32),
        ("top_token_ids", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)


def num_words(record: np.dtype[Any]) -> int:
    return record.itemsize // 4


def num_groups(vocab_size: int) -> int:
    return -(-vocab_size // GROUP_SIZE)


def word_of(record: np.dtype[Any], field: str) -> int:
    assert record.fields is not None
    return record.fields[field][1] // 4


@dataclass(frozen=True, slots=True)
class Draw:
    """The inputs for drawing n tokens. Those for one row are neighbours, and each assumes those before it."""

    logits: Tensor  # [n, vocab_size]
    rows: Tensor  # int32 [n]: indices into `settings` and `penalty_counts`
    positions: Tensor  # int32 [n]
    # int32 [n]: what the draw before this one is assumed to give, or NO_TOKEN if this is its row's first.
    drafts: Tensor
    settings: Tensor  # int32 [num_rows, words of SETTINGS]
    penalty_counts: Tensor  # int16 [num_rows, vocab_size]; meaningful only in penalised rows
    edits: Tensor  # int32: n EDIT_SPANS records, then what they point to
    any_adjusted: bool  # some row has penalties, edits or a mask
    any_truncated: bool
    is_final: bool = True  # every token drawn is emitted
