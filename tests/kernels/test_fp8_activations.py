"""FP8 activations, and the Hopper product that also takes 16-bit weights."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from kvrelay_kernels import card, experts, layers
from kvrelay_kernels.experts import ExpertRouting, ExpertWeights, Router
from kvrelay_kernels.layers import SWIGLU, Linear, Norm, Residual, reference
from kvrelay_kernels.layers.epilogue import Epilogue
from kvrelay_kernels.layers.methods import FP8_STEPS, scaled_config
from kvrelay_kernels.layers.residual import rms_norm_to_fp8
from kvrelay_kernels.layers.scaled_product import scaled_product
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Fp8Activations, Fp8Scaling
from kvrelay_kernels.quantised.activations import quantise
from testing.random_weights import random_weights, rounded_to_fp8, widen
from testing.triton_targets import compile_for_cards

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN

BF16, BLOCK, CHANNEL = torch.bfloat16, Fp8Scaling.BLOCK, Fp8Scaling.CHANNEL
FAST, REFERENCE = KernelMode.FAST, KernelMode.REFERENCE
FP8_ERROR = 0.027  # of rounding normal numbers to three bits of mantissa, relative to their norm


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["portable", on_gpu("hopper")])
def fp8_card(request, monkeypatch):
    """Makes the launchers choose the kernels of a card with FP8 tensor cores."""
    if request.param == "portable":
        monkeypatch.setattr("kvrelay_kernels.layers.methods._MIN_PORTABLE_FP8_TOKENS", 17)
        monkeypatch.setattr("kvrelay_kernels.experts.tiles._MIN_PORTABLE_FP8_LOAD", 6)
        own = card.current_card()
        monkeypatch.setattr(card, "_INTERPRETER", replace(own, capability=89))
        monkeypatch.setattr(card, "_describe", lambda *_: replace(own, capability=89))


def normal(*shape, device, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def worst_error(found, expected):
    """Of any one token."""
    return float(((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def gated(both):
    gate, up = both.float().chunk(2, -1)
    return silu(gate) * up


def test_each_block_is_rounded_by_its_own_largest_number(device):
    inputs = normal(3, 1184, device=device)
    inputs[0, 5], inputs[1, 128:256], inputs[2] = 3e4, 0, inputs[2] * 1e-6
    norm = Norm(normal(1184, device=device), 1e-6)
    for found, exact in (
        (quantise(inputs), inputs),
        (
            quantise(torch.cat([inputs.flip(1), inputs], 1) / 9, activation=SWIGLU),
            gated(torch.cat([inputs.flip(1), inputs], 1) / 9),
        ),
        (rms_norm_to_fp8(Residual(inputs), norm), reference.rms_norm(inputs.float(), norm)),
    ):
        # Now and then a number lies so near a tie that it rounds the other way.
        assert (
            torch.isclose(found.dequantise(), rounded_to_fp8(exact), rtol=1e-4, atol=0).float().mean() > 0.99
        )
        assert worst_error(found.dequantise(), exact.float()) < 1.3 * FP8_ERROR


@pytest.mark.parametrize(
    ("scaling", "num_tokens", "shape"),
    [(BLOCK, 20, (200, 320)), (CHANNEL, 70, (72, 160)), on_gpu(BLOCK, 1500, (2112, 7168))],
)
def test_the_portable_product_is_exact_for_its_operands(device, scaling, num_tokens, shape):
    linear = Linear(random_weights(shape, scaling, device), normal(shape[0], device=device))
    inputs, out = (
        quantise(normal(num_tokens, shape[1], device=device)),
        normal(num_tokens, shape[0], device=device),
    )
    exact = out + inputs.dequantise() @ widen(linear.weight).T + linear.bias
    scaled_product(inputs, linear, out, Epilogue.ADD, scaled_config(num_tokens, card.current_card()))
    assert worst_error(out, exact) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("config", FP8_STEPS, ids=str)
@pytest.mark.parametrize("form", [BLOCK, CHANNEL], ids=str)
def test_every_hopper_tile_is_exact_for_its_operands_every_time(device, form, config):
    from kvrelay_kernels.layers.hopper_product import hopper_product

    if not card.current_card().runs_gluon:
        pytest.skip("needs sm_90")
    # Tiles are ragged on every side, and each program takes several.
    dtype, num_tokens = torch.float16 if form is CHANNEL else BF16, 1301
    channels, features = {BLOCK: (4352, 960), CHANNEL: (4224, 992)}[form]
    linear = Linear(
        random_weights((channels, features), form, device, dtype),
        normal(channels, device=device, dtype=dtype),
    )
    inputs = quantise(normal(num_tokens, features, device=device, dtype=dtype))
    exact = inputs.dequantise() @ widen(linear.weight).T + linear.bias

    def run(out, epilogue, num_splits=1):
        hopper_product(inputs, linear, out, epilogue, replace(config, num_splits=num_splits))
        return out

    before = normal(num_tokens, channels, device=device, dtype=dtype)
    first, *later = (run(before.clone(), Epilogue.ADD) for _ in range(30))
    assert worst_error(first, before + exact) < 6e-3
    assert all(torch.equal(first, result) for result in later)
    assert (
        worst_error(run(exact.new_full((4, *exact.shape), torch.nan), Epilogue.STORE, 4).sum(0), exact) < 6e-3
    )
    if config.parts == 2:
        assert (
            worst_error(run(before.new_empty(num_tokens, channels // 2), Epilogue(SWIGLU)), gated(exact))
            < 8e-3
        )
    if (config.parts, config.width) == (2, 128):
        out = run(Fp8Activations.empty(num_tokens, channels // 2, device), Epilogue(SWIGLU))
        assert worst_error(out.dequantise(), gated(exact)) < 1.4 * FP8_ERROR


def run_mlp(mode, hidden, norm, gate_up, down):
    kernels, added = layers.select(mode), Residual(torch.zeros_like(hidden))
    kernels.add_linear(added, kernels.norm_activate(Residual(hidden), norm, gate_up, SWIGLU, down), down)
    return kernels.materialize(added)


@pytest.mark.parametrize(
    ("scaling", "sizes", "token_counts"),
    [
        (CHANNEL, (160, 96), [70]),
        on_gpu(BLOCK, (4096, 12288), [40, 100, 200, 700, 3000]),
        on_gpu(CHANNEL, (576, 1536), [40, 700]),
    ],
)
@pytest.mark.usefixtures("fp8_card")
def test_an_mlp_loses_only_what_rounding_its_activations_does(device, scaling, sizes, token_counts):
    size, inner_size = sizes
    matrices = [
        random_weights(shape, scaling, device) for shape in ((2 * inner_size, size), (size, inner_size))
    ]
    norm, plain = Norm(normal(size, device=device), 1e-6), [widen(matrix) for matrix in matrices]
    for num_tokens in token_counts:
        hidden = normal(num_tokens, size, device=device)
        found = run_mlp(FAST, hidden, norm, *map(Linear, matrices))
        normed = reference.rms_norm(hidden.float(), norm)
        exact, emulated = (
            gated(normed @ plain[0].T) @ plain[1].T,
            rounded_to_fp8(gated(rounded_to_fp8(normed) @ plain[0].T)) @ plain[1].T,
        )
        assert 0.8 < (found - exact).norm() / (emulated - exact).norm() < 1.1
        assert worst_error(found, exact) < 1.5 * worst_error(emulated, exact)


@pytest.mark.parametrize(
    ("sizes", "token_counts"), [((128, 128), [20]), on_gpu((4096, 4096), [40, 200, 1500])]
)
@pytest.mark.usefixtures("fp8_card")
def test_static_scales_round_and_clip_the_inputs_of_mlps_and_experts(device, sizes, token_counts):
    (size, inner_size), scales = sizes, (1 / 448, 0.2 / 448)  # so small that clipping changes the result
    matrices = [
        replace(random_weights(shape, CHANNEL, device), input_scale=torch.tensor([scale], device=device))
        for shape, scale in zip(((1, 2 * inner_size, size), (1, size, inner_size)), scales, strict=True)
    ]
    (gate_up, down), (first, second) = (widen(matrix[0]) for matrix in matrices), scales
    for num_tokens in token_counts:
        hidden, ones = normal(num_tokens, size, device=device), torch.ones(num_tokens, 1, device=device)
        norm = Norm(hidden.new_ones(size), 1e-6)
        normed = reference.rms_norm(hidden.float(), norm)
        expected = rounded_to_fp8(gated(rounded_to_fp8(normed, first) @ gate_up.T), second) @ down.T
        choices = experts.Choices(normed.to(BF16), 0 * ones.int(), ones)
        for found in (
            run_mlp(FAST, hidden, norm, *(Linear(matrix[0]) for matrix in matrices)),
            run_experts(FAST, choices, ExpertWeights(range(1), *matrices), ExpertRouting(1, 1)),
        ):
            assert worst_error(found, expected) < 2 * FP8_ERROR


@pytest.mark.usefixtures("fp8_card")
def test_deterministic_products_keep_their_activations(device):
    matrices = [random_weights(shape, BLOCK, device) for shape in ((256, 128), (128, 128))]
    operands = normal(70, 128, device=device), Norm(normal(128, device=device), 1e-6)
    found = run_mlp(KernelMode.DETERMINISTIC, *operands, *map(Linear, matrices))
    weight_only = [Linear(replace(matrix, fp8_scaling=None)) for matrix in matrices]
    assert torch.equal(found, run_mlp(KernelMode.DETERMINISTIC, *operands, *weight_only))


def run_experts(mode, choices, weights, routing):
    residual = Residual(torch.zeros_like(choices.inputs))
    experts.select(mode).add_experts(residual, choices, weights, routing)
    return residual.hidden


@pytest.mark.parametrize(
    ("form", "sizes", "token_counts"),
    [
        (BLOCK, (256, 128), [30]),
        on_gpu(BLOCK, (2048, 768), [1, 2, 9, 70, 250, 2000]),
        on_gpu(CHANNEL, (1088, 704), [70, 2000]),
        on_gpu(4, (2048, 768), [1, 40, 70, 250, 2000]),
        on_gpu(16, (2048, 1408), [2000]),
    ],
)
@pytest.mark.usefixtures("fp8_card")
def test_sorted_experts_match_the_reference(device, form, sizes, token_counts):
    (size, inner_size), routing = sizes, ExpertRouting(12 if len(token_counts) > 1 else 5, 3)
    held = range(1, routing.num_experts - 1)
    shapes = (len(held), 2 * inner_size, size), (len(held), size, inner_size)
    matrices = [random_weights(shape, form, device) for shape in shapes]
    router = Router(routing, random_weights((routing.num_experts, size), 16, device))
    for num_tokens in token_counts:
        hidden, num_real = normal(num_tokens, size, device=device), num_tokens - num_tokens // 8
        hidden[num_real:] = torch.nan
        count, norm = torch.tensor([num_real], device=device), Norm(hidden.new_ones(size), 1e-6)
        choices = experts.select(REFERENCE).route(Residual(hidden), norm, router, count)
        found = run_experts(FAST, choices, ExpertWeights(held, *matrices), routing)
        wide = replace(choices, inputs=choices.inputs.float())
        exact = run_experts(REFERENCE, wide, ExpertWeights(held, *map(widen, matrices)), routing)
        assert worst_error(found[:num_real], exact[:num_real]) < (0.015 if form in (4, 16) else 3 * FP8_ERROR)
        assert not found[num_real:].any()


def launch_mlp_and_experts(forms, token_counts):
    routing = ExpertRouting(2, 2)
    for form in forms:
        matrices = [random_weights(shape, form, "cpu") for shape in ((2, 1024, 512), (2, 512, 512))]
        for num_tokens in token_counts:
            hidden, chosen = torch.empty(num_tokens, 512, dtype=BF16), torch.empty(num_tokens, 2)
            run_mlp(FAST, hidden, Norm(hidden[0], 1e-6), *(Linear(matrix[0]) for matrix in matrices))
            choices = experts.Choices(hidden, chosen.int(), chosen)
            run_experts(FAST, choices, ExpertWeights(range(2), *matrices), routing)


@pytest.mark.slow
def test_ada_and_hopper_multiply_fp8_activations():
    for capability, kernels in compile_for_cards(launch_mlp_and_experts, [BLOCK], [1, 300]).items():
        products = {kernel.name for kernel in kernels} & {"_scaled_product", "_hopper_product"}
        assert products == {89: {"_scaled_product"}, 90: {"_hopper_product"}}.get(capability, set())
