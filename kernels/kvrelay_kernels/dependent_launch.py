"""Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it still runs.

Declare `DEPENDENT: tl.constexpr`, launch with `**dependent_launch_options()`, and have every program call
`wait_for_inputs(DEPENDENT)`, even one that then has nothing to do. Before that call a program may read
constants, such as weights, and nothing else. It may not write either: torch's allocator reuses buffers, so
its output may be what an earlier kernel is still reading.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.card import current_card


def dependent_launch_options() -> dict[str, bool]:
    supported = current_card().capability >= 90
    return {"DEPENDENT": supported, "launch_pdl": supported}


@triton.jit
def wait_for_inputs(DEPENDENT: tl.constexpr) -> None:
    """Let the next kernel start, then wait until all earlier ones have ended and their writes are visible."""
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
