"""The kernels for sm_90: the Triton releases that compile them, and their asynchronous products."""

import subprocess
import sys

import pytest
import torch
import triton

from kvrelay_kernels.attention import AttentionShape
from kvrelay_kernels.card import GLUON_RELEASES
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.quantised import Fp8Scaling
from testing.ptx import overwritten_operands
from testing.triton_targets import CARDS, compile_for_cards
from tests.kernels.test_attention_cards import MODES, USUAL, launch_steps
from tests.kernels.test_fp8_activations import launch_mlp_and_experts
from tests.kernels.test_latent import launch_at_published_widths
from tests.kernels.test_ptxas import MISCOMPILED

BF16 = torch.bfloat16
LOOP = """
$L__BB0_1:
    cvt.rn.bf16x2.f32 %r1, %r8, %r9;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r5,%r6}, {%r1,%r2,%r3,%r4}, %rd1, %p1, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned PENDING;
    @%p2 bra $L__BB0_1;
"""


def test_an_operand_that_the_next_turn_overwrites_is_found():
    assert overwritten_operands(LOOP.replace("PENDING", "1")) == {"cvt.rn.bf16x2.f32 %r1, %r8, %r9;"}
    assert not overwritten_operands(LOOP.replace("PENDING", "0"))


def launch_hopper_kernels():
    launch_steps(USUAL, MODES)
    launch_steps(MISCOMPILED, MODES[1:])
    launch_steps(AttentionShape(16, 2, 256, 64, BF16, fp8=True), MODES[:1])
    launch_steps(AttentionShape(32, 8, 128, 64, BF16, fp8=True), MODES[:1])
    for kv_dtype in (BF16, FP8):
        launch_at_published_widths(BF16, kv_dtype, (16, 32, 128))
    launch_mlp_and_experts([Fp8Scaling.BLOCK, 4, "nvfp4", 16], [8, 300])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", GLUON_RELEASES)
def test_each_known_triton_compiles_them_with_no_operand_overwritten(tmp_path, monkeypatch, release):
    if not triton.__version__.startswith(f"{release}."):
        options = "--quiet", "--no-deps", "--no-compile", "--target", tmp_path
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"triton=={release}.*"], check=True)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (kernels,) = compile_for_cards(launch_hopper_kernels, capabilities=[90]).values()
    assert {
        "attend_items_on_hopper",
        "attend_absorbed_on_hopper",
        "_attend_expanded_on_hopper",
        "_hopper_product",
        "_unpacking_product",
    } <= {k.name for k in kernels}
    assert {kernel.name: found for kernel in kernels if (found := overwritten_operands(kernel.ptx))} == {}
    assert not [kernel.name for kernel in kernels if "s16x2" in kernel.ptx]


def test_an_unknown_triton_turns_them_off_and_says_what_to_install(monkeypatch, caplog):
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    assert not CARDS[86].runs_gluon
    assert not caplog.text
    assert not CARDS[90].runs_gluon
    assert "Triton 3.60.0" in caplog.text
    assert "slower kernels" in caplog.text
    assert f"Triton {GLUON_RELEASES[0]} to {GLUON_RELEASES[-1]}" in caplog.text
