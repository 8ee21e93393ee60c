"""Every activation, with biases, in each kernel that can end in one."""

import pytest
import torch
from torch.nn import functional

from kvrelay_kernels import experts, layers
from kvrelay_kernels.experts import Choices, ExpertRouting, ExpertWeights
from kvrelay_kernels.layers import GEGLU, RELU2, Activation, Linear, Norm, Residual
from kvrelay_kernels.layers.reference import activate
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Fp8Scaling
from kvrelay_kernels.quantised.activations import quantise
from testing.random_weights import random_weights
from testing.triton_targets import compile_for_cards

# The limits are low enough to bite.
ACTIVATIONS = {
    "Gemma": GEGLU,
    "Nemotron": RELU2,
    "gpt-oss": Activation("silu", limit=0.75, alpha=1.702, up_offset=1.0),
    "DeepSeek-V4": Activation("silu", limit=0.75),
}
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
# The products differ only in whether there is a gate.
gated_and_not = pytest.mark.parametrize("activation", [ACTIVATIONS["gpt-oss"], RELU2], ids=["gated", "not"])
ROUTING = ExpertRouting(4, 2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_reference_follows_the_papers():
    both = 2 * torch.randn(5, 64)
    gate, up = both.chunk(2, -1)
    low_gate, low_up = gate.clamp(max=0.75), up.clamp(-0.75, 0.75)
    expected = {
        "Gemma": functional.gelu(gate, approximate="tanh") * up,
        "Nemotron": both.relu() ** 2,
        "gpt-oss": low_gate * torch.sigmoid(1.702 * low_gate) * (low_up + 1),
        "DeepSeek-V4": functional.silu(low_gate) * low_up,
    }
    for name, activation in ACTIVATIONS.items():
        torch.testing.assert_close(activate(both, activation), expected[name])


def random_linear(shape, form, device):
    """With its dequantised twin."""
    weight = random_weights(shape, form, device)
    bias = (torch.randn(shape[:-1], device=device) / 2).bfloat16()
    plain = weight if form == 16 else weight.dequantise(torch.float32)
    return Linear(weight, bias), Linear(plain.float(), bias.float())


def worst_error(ours, expected):
    return ((ours.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def dense_error(activation, form, num_tokens, size, device):
    linear, twin = random_linear((activation.parts * size, size), form, device)
    hidden = torch.randn(num_tokens, size, device=device).bfloat16()
    norm = Norm(torch.ones(size, device=device), 1e-6)
    ours = layers.select(KernelMode.FAST).norm_activate(Residual(hidden), norm, linear, activation)
    reference = layers.select(KernelMode.REFERENCE)
    return worst_error(ours, reference.norm_activate(Residual(hidden.float()), norm, twin, activation))


def expert_error(activation, form, num_tokens, size, device):
    held, inputs = range(1, 4), torch.randn(num_tokens, size, device=device).bfloat16()
    shares, chosen = torch.rand(num_tokens, 4, device=device).topk(2)
    gate_ups = random_linear((3, activation.parts * size, size), form, device)
    downs = random_linear((3, size, size), form, device)
    results = []
    for mode, own, gate_up, down in zip(
        (KernelMode.FAST, KernelMode.REFERENCE), (inputs, inputs.float()), gate_ups, downs, strict=True
    ):
        weights = ExpertWeights(held, gate_up.weight, down.weight, activation, gate_up.bias, down.bias)
        residual = Residual(torch.zeros_like(own))
        experts.select(mode).add_experts(residual, Choices(own, chosen.int(), shares), weights, ROUTING)
        results.append(residual.hidden)
    return worst_error(*results)


@gated_and_not
@pytest.mark.parametrize(("form", "num_tokens"), [(16, 1), (16, 5), (16, 70), (4, 1)])
def test_dense_products_match_the_reference(device, activation, form, num_tokens):
    assert dense_error(activation, form, num_tokens, 128, device) < 0.02


@gated_and_not
@pytest.mark.parametrize(("form", "num_tokens"), [(16, 5), (4, 1)])
def test_experts_match_the_reference(device, activation, form, num_tokens):
    assert expert_error(activation, form, num_tokens, 128, device) < 0.02


@gated_and_not
def test_one_tokens_experts_match_the_reference(device, activation):
    assert expert_error(activation, 16, 1, 24, device) < 0.02


@each_activation
def test_quantising_an_activation_matches_the_reference(device, activation):
    both = torch.randn(3, activation.parts * 160, device=device)
    assert worst_error(quantise(both, activation=activation).dequantise(), activate(both, activation)) < 0.05


@pytest.mark.gpu
@gated_and_not
@pytest.mark.parametrize("form", [16, 4, Fp8Scaling.BLOCK])
def test_hoppers_products_match_the_reference(device, activation, form):
    for num_tokens in (100, 1100):
        for error in (dense_error, expert_error):
            assert error(activation, form, num_tokens, 1024, device) < (0.02 if form in (4, 16) else 0.09)


def launch_every_kernel(activation):
    for form in (16, 4, Fp8Scaling.BLOCK):
        for num_tokens in (1, 9, 1100):
            dense_error(activation, form, num_tokens, 512, "cpu")
            expert_error(activation, form, num_tokens, 512, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Nemotron", "gpt-oss"])
def test_every_kernel_compiles(name):
    compile_for_cards(launch_every_kernel, ACTIVATIONS[name], capabilities=(90,))
