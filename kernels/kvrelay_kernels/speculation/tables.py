"""What the speculation kernels read and write."""

from typing import NamedTuple

from torch import Tensor

# In tokens. What follows a single token is seldom the same twice, and a longer match is hardly a better one.
MIN_MATCH, MAX_MATCH = 2, 8


class Draws(NamedTuple):
    """A verifying step draws after each token of its decoding sequences, then at the end of each chunk."""

    indices: Tensor  # of the token in the batch; 0 for padding
    rows: Tensor
    positions: Tensor  # of the token being drawn
    drafts: Tensor  # as in sampling's Draw


class Runs(NamedTuple):
    """What a step's first sequences emit."""

    token_ids: Tensor  # for each draw: its token, or NO_TOKEN from the end of its sequence's run on
    num_decodes: int
    num_sequences: int
