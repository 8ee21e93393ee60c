"""Asks for weights to be brought to L2 while a program still waits for its inputs. Needs sm_90."""

import triton
import triton.language as tl


@triton.jit
def prefetch(addresses: tl.tensor, size_bytes: int) -> None:
    """Both are multiples of 16."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [addresses, size_bytes],
        tl.int32,
        is_pure=False,
        pack=1,
    )
