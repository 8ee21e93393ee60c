"""ptxas never sees the packed 16-bit integer instructions that it miscompiles."""

import pytest
import torch
import triton
import triton.language as tl

from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.launch import launch
from kvrelay_kernels.mode import KernelMode
from testing.attention_steps import Pool
from testing.triton_targets import compile_for_cards

# With Triton 3.6, each token of this shape lost its own key.
MISCOMPILED = AttentionShape(num_heads=9, num_kv_heads=3, head_dim=64, page_size=16, dtype=torch.bfloat16)


@triton.jit
def add_to_halves(words):
    cells = words + tl.arange(0, 32)
    added = tl.inline_asm_elementwise(
        "add.s16x2 $0, $1, $2;", "=r,r,r", [tl.load(cells), 0x10002], tl.int32, is_pure=True, pack=1
    )
    tl.store(cells, added)


def launch_packed_addition():
    launch(add_to_halves, (1,), torch.zeros(32, dtype=torch.int32))


def test_a_packed_addition_is_split():
    ((kernel,),) = compile_for_cards(launch_packed_addition, capabilities=[90]).values()
    assert "16x2" not in kernel.ptx
    assert kernel.ptx.count("add.s16 ") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
def test_attention_with_three_heads_to_a_group_is_right(mode):
    pool, decodes, chunks = Pool.random(MISCOMPILED, [200, 200], "cuda"), [(0, 100)], [(1, 30, 190)]
    output = pool.attend(select(mode), decodes, chunks)
    torch.testing.assert_close(output.double(), pool.exact(decodes, chunks), atol=2e-2, rtol=2e-2)
