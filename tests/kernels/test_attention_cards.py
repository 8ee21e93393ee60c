"""The Triton attention kernels compile for every supported card, in few variants."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kvrelay_kernels import layers
from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.mode import KernelMode
from testing.attention_steps import Pool
from testing.triton_targets import CARDS, compile_for_cards

USUAL = AttentionShape(num_heads=32, num_kv_heads=8, head_dim=128, page_size=64, dtype=torch.bfloat16)
MODES = (KernelMode.FAST, KernelMode.DETERMINISTIC)


def launch_steps(shape, modes):
    """Steps whose counts, bounds, table widths and windows all differ, as a server's do."""
    for mode in modes:
        for length, padding, window in [
            (13 * shape.page_size, 0, None),
            (20, 15, 1),
            (20, 2, None),
            (70, 3, 4096),
        ]:
            pool = Pool.random(shape, [length, length], "cpu")
            pool.attend(select(mode), [(0, 5)], [], padding=padding, window=window)
            pool.attend(select(mode), [(0, 5)], [(1, 0, 15)], padding=padding, window=window)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CARDS)
def test_a_usual_model_needs_few_variants_of_each_kernel(capability):
    (kernels,) = compile_for_cards(launch_steps, USUAL, MODES, capabilities=(capability,)).values()
    assert len(kernels) == 9, [kernel.name for kernel in kernels]


@pytest.mark.slow
def test_the_widest_heads_fit_the_smallest_card():
    compile_for_cards(launch_steps, AttentionShape(8, 1, 256, 16, torch.float32), MODES, capabilities=(86,))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "sizes", [(9, 3, 64, 16), (28, 4, 80, 32), (4, 4, 96, 128), (16, 2, 256, 256), (32, 1, 128, 64)], ids=str
)
def test_other_shapes_fit_every_card(sizes, dtype):
    compile_for_cards(launch_steps, AttentionShape(*sizes, dtype), MODES)


def launch_gated_layer(shape, decode_tokens, modes):
    pool = replace(Pool.random(shape, [40, 40], "cpu"), decode_tokens=decode_tokens)
    batch, query = pool.step([(0, 5)], [(1, 0, 15)])
    qkv = query.new_empty(len(query), 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim)
    rotary = layers.Rotary(torch.empty(40, shape.head_dim // 4), gated=True)
    log_sums = torch.empty(query.shape[:2]) if shape.token_stride > 1 else None
    for mode in modes:
        kernels = select(mode)
        layers.select(mode).rotate_and_store(qkv, rotary, batch.positions, batch.slots, pool.pages)
        plan = kernels.plan(batch, shape)
        context = kernels.attend(query, pool.pages, plan, scale=1.0, window=None, log_sums=log_sums)
        kernels.gate(context, query)
        if log_sums is not None:
            kernels.merge(context.expand(3, *context.shape), log_sums.expand(3, *log_sums.shape))


@pytest.mark.slow
def test_fp8_kv_compiles_for_ampere():
    shape = AttentionShape(8, 1, 256, 64, torch.bfloat16, fp8=True)
    compile_for_cards(launch_gated_layer, shape, 1, MODES[:1], capabilities=(86,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "decode_tokens"),
    [
        (AttentionShape(16, 1, 256, 64, torch.bfloat16), 4),
        (AttentionShape(8, 1, 256, 16, torch.bfloat16, fp8=True, first_token=1, token_stride=4), 4),
        (replace(USUAL, fp8=True), 17),
        (AttentionShape(9, 3, 64, 16, torch.float32, fp8=True), 5),
    ],
    ids=["wide drafts", "interleaved", "many drafts", "float32"],
)
def test_drafts_fp8_and_interleaved_keys_fit_every_card(shape, decode_tokens):
    compile_for_cards(launch_gated_layer, shape, decode_tokens, MODES)


def test_the_cpu_path_does_not_import_triton():
    script = """
import sys
sys.modules["triton"] = None
from kvrelay_kernels.attention import select
from kvrelay_kernels.mode import KernelMode
select(KernelMode.REFERENCE)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
