"""The dry run, and the test support that is built on it."""

import os

import pytest
import torch
import triton
import triton.language as tl

from kvrelay_kernels.card import current_card
from kvrelay_kernels.launch import cdiv, compile_only, launch, next_power_of_2
from testing.triton_targets import compile_for_cards


@triton.jit
def _square(matrix, output, size: tl.constexpr):
    cells = tl.arange(0, size)[:, None] * size + tl.arange(0, size)
    tile = tl.load(matrix + cells)
    tl.store(output + cells, tl.dot(tile, tile))


@triton.jit
def _sum_of_products(matrices, output, count):
    cells = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for index in range(count):
        total += tl.dot(
            tl.load(matrices + index * 8192 + cells), tl.load(matrices + index * 8192 + 4096 + cells)
        )
    tl.store(output + cells, total)


@triton.jit
def _fill(output, value: float):
    tl.store(output, 0.0 if value is None else value)


def launch_squares():
    matrix = torch.empty(32, 32, dtype=torch.bfloat16)
    for size in (16, 16, 32 if current_card().capability == 90 else 16):
        launch(_square, (1,), matrix, matrix, size=size)


def launch_a_deep_pipeline():
    matrices = torch.empty(8192, dtype=torch.bfloat16)
    launch(_sum_of_products, (1,), matrices, matrices, 100, num_stages=9)


def test_a_dry_run_launches_nothing_and_a_real_one_does(device):
    matrix = torch.randint(-9, 9, (16, 16), generator=torch.Generator().manual_seed(0)).to(
        device, torch.bfloat16
    )
    output = torch.zeros_like(matrix)
    with compile_only():
        launch(_square, (1,), matrix, output, size=16)
    assert not output.any()
    launch(_square, (1,), matrix, output, size=16)
    assert torch.equal(output, (matrix.float() @ matrix.float()).bfloat16())


def test_none_for_a_number_fails_in_the_interpreter_as_on_a_card(device):
    with pytest.raises(TypeError, match="number"):
        launch(_fill, (1,), torch.empty(1, device=device), None)


def test_each_card_gets_its_own_distinct_variants():
    compiled = compile_for_cards(launch_squares, capabilities=(86, 90))
    assert [len(kernels) for kernels in compiled.values()] == [1, 2]
    assert ".target sm_86" in compiled[86][0].ptx


def test_a_kernel_that_outgrows_a_card_is_caught():
    with pytest.raises(AssertionError, match="_sum_of_products on sm_86"):
        compile_for_cards(launch_a_deep_pipeline, capabilities=(86,))


def test_the_interpreter_does_not_leak_into_child_processes():
    assert os.environ.get("TRITON_INTERPRET") != "1"


def test_launchers_round_as_kernels_do():
    for count in (*range(300), 2**31 - 1, 2**31, 2**31 + 1):
        assert next_power_of_2(count) == triton.next_power_of_2(count)
        assert cdiv(count, 64) == triton.cdiv(count, 64)
