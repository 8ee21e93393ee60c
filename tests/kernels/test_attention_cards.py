"""The Triton attention kernels compile for every supported card, in few variants."""

import subprocess
import sys

import pytest
import torch

from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.mode import KernelMode
from tests.support.attention_steps import Pool
from tests.support.triton_targets import compile_for_cards

USUAL = AttentionShape(num_heads=32, num_kv_heads=8, head_dim=128, page_size=64, dtype=torch.bfloat16)
MODES = (KernelMode.FAST, KernelMode.DETERMINISTIC)


def launch_steps(shape, modes):
    """Steps whose counts, bounds, table widths and windows all differ, as a server's do."""
    for mode in modes:
        for length, padding, window in [(13 * shape.page_size, 0, None), (20, 15, 1), (70, 3, 4096)]:
            pool = Pool.random(shape, [length, length], "cpu")
            pool.attend(select(mode), [(0, 5)], [], padding=padding, window=window)
            pool.attend(select(mode), [(0, 5)], [(1, 0, 15)], padding=padding, window=window)


def test_a_usual_model_needs_a_planner_and_a_kernel_for_each_kind_of_work():
    for capability, kernels in compile_for_cards(launch_steps, USUAL, MODES).items():
        assert len(kernels) == 6, (capability, [kernel.name for kernel in kernels])


def test_the_widest_heads_fit_the_smallest_card():
    compile_for_cards(launch_steps, AttentionShape(8, 1, 256, 16, torch.float32), MODES, capabilities=(86,))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "sizes", [(9, 3, 64, 16), (28, 4, 80, 32), (4, 4, 96, 128), (16, 2, 256, 256), (32, 1, 128, 64)], ids=str
)
def test_other_shapes_fit_every_card(sizes, dtype):
    compile_for_cards(launch_steps, AttentionShape(*sizes, dtype), MODES)


def test_the_cpu_path_does_not_import_triton():
    script = """
import sys
sys.modules["triton"] = None
from kvrelay_kernels.attention import select
from kvrelay_kernels.mode import KernelMode
select(KernelMode.REFERENCE)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
