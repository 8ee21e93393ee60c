"""The tokens that grammars allow in a step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class GrammarMasks:
    indices: list[
        int
    ]  # into the step's draws: SchedulerOutput.decode_tokens for each decode row, then the chunks'
    # [len(indices), ceil(vocab_size / 32)]: token t is allowed if bit t % 32 of word t // 32 is set.
    bitmask: NDArray[np.int32]
