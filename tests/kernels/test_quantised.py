"""The products of quantised matrices, against the reference's on the dequantised ones."""

import re
from dataclasses import replace
from itertools import cycle

import pytest
import torch

from kvrelay_kernels.card import current_card
from kvrelay_kernels.layers import SWIGLU, Linear, Norm, Residual, select
from kvrelay_kernels.layers.epilogue import Epilogue
from kvrelay_kernels.layers.methods import UNPACKING_STEPS
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Quantised
from kvrelay_kernels.quantised.expansion import expand
from testing.ptx import overwritten_operands
from testing.quantised import E2M1
from testing.random_weights import FP4_GROUPS, fill_with_fp4, random_weights
from testing.triton_targets import compile_for_cards

FAST, DETERMINISTIC = KernelMode.FAST, KernelMode.DETERMINISTIC
RELATIVE_ERROR = {torch.float32: 5e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


def random_matrix(num_rows, num_groups, group_size, bits, dtype, device, *, ordered=False):
    """An ordered one has padding in a tenth of its slots. `bits` may also name a format of 4-bit floats."""
    if fp4 := bits in FP4_GROUPS:
        num_groups, group_size, bits = num_groups * group_size // FP4_GROUPS[bits], FP4_GROUPS[bits], 4
    num_slots = num_groups * group_size
    in_features = num_slots * 9 // 10 if ordered else num_slots
    matrix = Quantised.empty(
        (num_rows, in_features),
        num_groups,
        group_size,
        bits=bits,
        ordered=ordered,
        dtype=dtype,
        device=device,
        fp4=fp4,
    )
    scales = (0.5 + torch.rand(num_rows, num_groups, device=device)) * in_features**-0.5
    if fp4:
        fill_with_fp4(matrix)
    elif bits == 4:
        codes = torch.randint(16, (num_rows, num_slots), dtype=torch.uint8, device=device)
        matrix.fill(
            slice(None), codes, (scales / 6).half().float(), torch.randint_like(codes[:, :num_groups], 16)
        )
    else:
        codes = (torch.randn(num_rows, num_slots, device=device) * 70).to(torch.float8_e4m3fn)
        matrix.fill(slice(None), codes.view(torch.uint8), scales / 70, None)
    if ordered:
        order = torch.randperm(num_slots, device=device)
        matrix.order.copy_(order.where(order < in_features, -1))
    return matrix


def run_products(kernels, hidden, norm, linear, residual):
    added = Residual(residual.clone())
    kernels.add_linear(added, hidden, linear)
    stored = kernels.norm_linear(Residual(hidden), norm, linear)
    return stored, kernels.norm_activate(Residual(hidden), norm, linear, SWIGLU), kernels.materialize(added)


def random_operands(matrix, num_tokens, *, bias):
    def normal(*shape):
        return torch.randn(shape, device=matrix.words.device).to(matrix.dtype)

    num_rows, in_features = matrix.shape
    linear = Linear(matrix, normal(num_rows) if bias else None)
    return (
        normal(num_tokens, in_features),
        Norm(normal(in_features), 0.1),
        linear,
        normal(num_tokens, num_rows),
    )


def check_products(mode, hidden, norm, linear, residual):
    wide = Linear(
        linear.weight.dequantise(torch.float32), None if linear.bias is None else linear.bias.float()
    )
    expected = run_products(
        select(KernelMode.REFERENCE),
        hidden.float(),
        Norm(norm.weight.float(), norm.eps),
        wide,
        residual.float(),
    )
    for actual, exact in zip(
        run_products(select(mode), hidden, norm, linear, residual), expected, strict=True
    ):
        errors = (actual.float() - exact).norm(dim=-1) / exact.norm(dim=-1)
        assert errors.max() < RELATIVE_ERROR[actual.dtype]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("bits", [4, 8, *(pytest.param(form, marks=pytest.mark.slow) for form in FP4_GROUPS)])
@pytest.mark.parametrize(
    ("mode", "num_tokens", "num_rows", "groups", "dtype", "ordered"),
    [
        (FAST, 1, 38, (35, 128), torch.bfloat16, False),
        (FAST, 1, 38, (5, 32), torch.float16, True),
        (FAST, 1, 22, (3, 64), torch.float32, False),
        (FAST, 3, 100, (4, 128), torch.bfloat16, False),
        (FAST, 17, 70, (7, 32), torch.float16, True),
        (DETERMINISTIC, 70, 70, (3, 32), torch.bfloat16, True),
        (DETERMINISTIC, 1, 70, (2, 64), torch.float32, False),
    ],
)
def test_products_match_the_reference(device, bits, mode, num_tokens, num_rows, groups, dtype, ordered):
    matrix = random_matrix(num_rows, *groups, bits, dtype, device, ordered=ordered)
    check_products(mode, *random_operands(matrix, num_tokens, bias=ordered or dtype == torch.float32))


@pytest.mark.parametrize("bits", [4, 8, "mxfp4"])
def test_many_tokens_go_through_an_expanded_matrix(device, bits):
    matrix = random_matrix(70, 3, 64, bits, torch.float16, device)
    hidden, _, linear, residual = random_operands(matrix, 2000, bias=True)
    exact = residual + hidden.float() @ matrix.dequantise(torch.float32).T + linear.bias
    select(FAST).add_linear(Residual(residual), hidden, linear)
    torch.testing.assert_close(residual.float(), exact, atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", RELATIVE_ERROR)
@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_expands_exactly(device, bits, dtype):
    matrix = Quantised.empty((16, 256), 2, 128, bits=bits, ordered=False, dtype=dtype, device=device)
    numbers = torch.arange(256, device=device).expand(16, 256)
    zeros = torch.arange(16, device=device)[:, None].expand(16, 2)
    codes = numbers % 16 if bits == 4 else numbers.where(numbers & 0x7F != 0x7F, 0)  # which is NaN
    scales = torch.full((16, 2), 0.25, device=device)
    matrix.fill(slice(None), codes.byte(), scales, zeros.byte() if bits == 4 else None)
    exact = (codes - zeros[:, :1] if bits == 4 else codes.byte().view(torch.float8_e4m3fn)).to(dtype) / 4
    assert torch.equal(expand(matrix), exact)
    assert torch.equal(matrix.dequantise(dtype), exact)


@pytest.mark.parametrize("dtype", RELATIVE_ERROR)
@pytest.mark.parametrize("group_size", FP4_GROUPS.values())
def test_every_4_bit_float_expands_exactly_with_every_scale(device, group_size, dtype):
    shape = 16, 256 * group_size
    matrix = Quantised.empty(
        shape, 256, group_size, bits=4, ordered=False, dtype=dtype, device=device, fp4=True
    )
    codes = (torch.arange(16, device=device)[:, None] + torch.arange(shape[1], device=device)) % 16
    numbers = torch.arange(256, device=device).expand(16, 256)
    e4m3 = numbers.where(numbers & 0x7F != 0x7F, 0).byte().view(torch.float8_e4m3fn).float()
    scales = e4m3 if group_size == 16 else (numbers % 22 - 12.0).exp2().round(decimals=12)
    matrix.fill_fp4(slice(None), codes.byte(), scales, 0.5)
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=device)
    exact = (values[codes] * scales.repeat_interleave(group_size, 1) / 2).to(dtype)
    assert torch.equal(expand(matrix), exact)
    assert torch.equal(matrix.dequantise(dtype), exact)


def test_the_scale_of_an_empty_group_costs_the_others_no_range(device):
    matrix = Quantised.empty((2, 64), 2, 32, bits=4, ordered=False, device=device, fp4=True)
    codes = torch.tensor([[8, 3], [0, 0]], dtype=torch.uint8, device=device).repeat_interleave(32, 1)
    matrix.fill_fp4(slice(None), codes, torch.tensor([[2.0**100, 0.25], [2.0**-127, 0]], device=device), 1.0)
    assert expand(matrix)[:, ::32].tolist() == [[0, 0.375], [0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [
        ("mxfp4", (5760, 2880), torch.bfloat16),
        ("nvfp4", (6144, 4096), torch.bfloat16),
        ("nvfp4", (2688, 1856), torch.float16),
    ],
)
def test_4_bit_floats_match_at_real_widths(device, form, shape, dtype):
    matrix = random_weights(shape, form, device, dtype)
    for num_tokens in (1, 3, 20, 40, 200, 2100):
        check_products(FAST, *random_operands(matrix, num_tokens, bias=True))


TILE_FORMS = [
    (4, 128, torch.bfloat16),
    ("mxfp4", 32, torch.bfloat16),
    (4, 32, torch.float16),
    ("nvfp4", 32, torch.float16),
    (4, 64, torch.bfloat16),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("config", "form"), [*zip(UNPACKING_STEPS, cycle(TILE_FORMS))], ids=str)
def test_every_hopper_tile_is_exact_for_its_operands_every_time(device, config, form):
    if not current_card().runs_gluon:
        pytest.skip("needs sm_90")
    from kvrelay_kernels.layers.unpacking_product import unpacking_product

    # Tiles are ragged on every side, and each program takes several.
    bits, group_size, dtype = form
    matrix = random_matrix(4288, -(-928 // group_size), group_size, bits, dtype, device)
    inputs, _, linear, before = random_operands(matrix, 1301, bias=True)
    exact = inputs.float() @ matrix.dequantise(torch.float32).T + linear.bias

    def run(out, epilogue, num_splits=1):
        unpacking_product(inputs, linear, out, epilogue, replace(config, num_splits=num_splits))
        return out

    first, *later = (run(before.clone(), Epilogue.ADD) for _ in range(30))
    assert all(torch.equal(first, result) for result in later)
    gate, up = exact.chunk(2, -1)
    for found, expected in (
        (first, before + exact),
        (run(exact.new_full((4, *exact.shape), torch.nan), Epilogue.STORE, 4).sum(0), exact),
        (run(before.new_full(gate.shape, torch.nan), Epilogue(SWIGLU)), gate * gate.sigmoid() * up),
    ):
        assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < RELATIVE_ERROR[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "ordered"), [(8, False), (4, False), (4, True)])
def test_products_match_at_real_widths_with_partly_filled_tiles(device, bits, ordered):
    matrix = random_matrix(6144, 32, 128, bits, torch.bfloat16, device, ordered=ordered)
    for num_tokens in (1, 3, 17, 40, 100, 200, 300):
        check_products(FAST, *random_operands(matrix, num_tokens, bias=False))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8, "nvfp4"])
def test_deterministic_products_do_not_depend_on_the_batch(device, bits):
    matrix = random_matrix(1024, 32, 128, bits, torch.bfloat16, device)
    hidden, norm, linear, residual = random_operands(matrix, 700, bias=False)
    together = run_products(select(DETERMINISTIC), hidden, norm, linear, residual)
    for count in (1, 20, 40, 100):
        alone = run_products(select(DETERMINISTIC), hidden[-count:], norm, linear, residual[-count:])
        assert all(torch.equal(some, whole[-count:]) for some, whole in zip(alone, together, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8, "mxfp4"])
@pytest.mark.parametrize("num_tokens", [1, 16, 128])
def test_a_product_gives_the_same_bits_every_time(device, bits, num_tokens):
    operands = random_operands(
        random_matrix(4096, 96, 128, bits, torch.bfloat16, device), num_tokens, bias=False
    )
    first, *later = (torch.cat(run_products(select(FAST), *operands), 1) for _ in range(100))
    assert all(torch.equal(first, result) for result in later)


def launch_products(cases):
    for mode, bits, dtype, group_size, token_counts in cases:
        kernels, ordered = select(mode), group_size == 32
        group_size = FP4_GROUPS.get(bits, group_size)
        matrix = Quantised.empty(
            (6144, 4096),
            4096 // group_size,
            group_size,
            bits=4 if bits in FP4_GROUPS else bits,
            fp4=bits in FP4_GROUPS,
            ordered=ordered,
            dtype=dtype,
            device="meta",
        )
        for num_tokens in token_counts or kernels.variant_token_counts([Linear(matrix)]):
            hidden, norm, linear, _ = random_operands(matrix, num_tokens, bias=False)
            kernels.norm_activate(Residual(hidden), norm, linear, SWIGLU)


def test_both_forms_compile_for_ampere_and_hopper():
    cases = [(FAST, 4, torch.float16, 128, [8]), (FAST, 8, torch.bfloat16, 128, [1])]
    compiled = compile_for_cards(launch_products, cases, capabilities=[86, 90])
    # No product may still be reading its registers when the next weights are unpacked.
    waits = re.findall(r"wgmma.wait_group.sync.aligned (\d+)", "".join(kernel.ptx for kernel in compiled[90]))
    assert set(waits) == {"0"}


def test_each_thread_keeps_its_own_run_of_4_bit_floats_for_the_tensor_cores():
    """Their sums are right only if Triton leaves neighbouring runs with neighbouring threads."""
    cases = [(FAST, "nvfp4", torch.bfloat16, 128, [1])]
    (kernel,) = compile_for_cards(launch_products, cases, capabilities=[86])[86]
    before, _, _ = kernel.ptx.rpartition("mma.sync")
    assert "ld.global.L1::evict_first.L2::cache_hint.v4" in before
    assert not re.search(r"st\.shared|stmatrix|shfl", before)


@pytest.mark.slow
def test_hopper_never_unpacks_into_registers_that_a_product_reads():
    cases = [(FAST, bits, torch.bfloat16, 128, [64, 256, 2048]) for bits in (4, *FP4_GROUPS)]
    kernels = compile_for_cards(launch_products, cases, capabilities=[90])[90]
    assert any(kernel.name == "_unpacking_product" for kernel in kernels)
    assert not any(overwritten_operands(kernel.ptx) for kernel in kernels)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("bits", [4, 8, "mxfp4"])
def test_every_variant_fits_every_card(bits):
    forms = [(FAST, torch.bfloat16, 128), (DETERMINISTIC, torch.float16, 32), (FAST, torch.float32, 64)]
    compile_for_cards(launch_products, [(mode, bits, dtype, size, None) for mode, dtype, size in forms])
