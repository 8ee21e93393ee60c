"""Verifies drafts against the tokens that were drawn."""

import triton
import triton.language as tl

from kvrelay_kernels.sampling.constants import NO_TOKEN, PENALISED, SETTINGS_WORDS
from kvrelay_kernels.sampling.rows import count_token


@triton.jit(do_not_specialize_on_alignment=["emitted", "rows", "drafts"])
def verify(
    emitted: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    settings: tl.tensor,
    penalty_counts: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """The program of a row's first draw walks its run."""
    index, count = tl.program_id(0), tl.num_programs(0)
    if tl.load(drafts + index) != NO_TOKEN:
        return
    row = tl.load(rows + index)
    penalised = tl.load(settings + row * SETTINGS_WORDS + PENALISED) != 0
    token_id = tl.load(emitted + index)
    in_run = index < count
    while in_run:
        tl.store(emitted + index, token_id)
        if penalised & (token_id != NO_TOKEN):
            count_token(penalty_counts + row.to(tl.int64) * VOCAB_SIZE + token_id)
        tl.debug_barrier()  # the next token may be the same one
        index += 1
        draft = tl.load(drafts + index, index < count, NO_TOKEN)
        in_run = draft != NO_TOKEN
        token_id = tl.load(emitted + index, in_run & (draft == token_id), NO_TOKEN)
