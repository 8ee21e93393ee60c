from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.experts import Choices, ExpertRouting, ExpertWeights, Router, select
from kvrelay_kernels.experts.interface import NO_EXPERT
from kvrelay_kernels.experts.lists import list_by_expert, sort_by_expert
from kvrelay_kernels.layers import RELU2, SWIGLU, Activation, Norm, Residual
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Quantised
from testing.random_weights import random_weights
from testing.triton_targets import compile_for_cards

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN

REFERENCE, FAST, DETERMINISTIC = map(
    select, (KernelMode.REFERENCE, KernelMode.FAST, KernelMode.DETERMINISTIC)
)
ROUTINGS = {
    "softmax": ExpertRouting(12, 3),
    "not normalised": ExpertRouting(8, 2, normalise=False),
    "sigmoid": ExpertRouting(10, 4, scoring="sigmoid", scale=2.5),
    "groups": ExpertRouting(18, 4, scoring="sigmoid", scale=2.5, num_groups=6, top_groups=2),
    "DeepSeek-V3": ExpertRouting(256, 8, scoring="sigmoid", scale=2.5, num_groups=8, top_groups=4),
    "Qwen3-Next": ExpertRouting(512, 10, num_shared=1, shared_gate=True),
    "DeepSeek-V4": ExpertRouting(24, 6, scoring="sqrtsoftplus", scale=1.5),
    "two shared": ExpertRouting(10, 4, scoring="sigmoid", scale=2.5, num_shared=2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, device, dtype=torch.float32):
    """Scaled so that a product with it keeps the size of its inputs."""
    return (torch.randn(shape, device=device) * shape[-1] ** -0.5).to(dtype)


def random_router(routing, size, device, dtype=torch.float32):
    bias = torch.randn(routing.num_experts, device=device) / 2 if routing.scoring != "softmax" else None
    return Router(
        routing, normal(routing.num_experts + routing.shared_gate, size, device=device, dtype=dtype), bias
    )


def random_experts(held, size, inner_size, device, dtype):
    shapes = (2 * inner_size, size), (size, inner_size)
    return ExpertWeights(held, *(normal(len(held), *shape, device=device, dtype=dtype) for shape in shapes))


def route(kernels, hidden, router, num_real, token_ids=None):
    norm = Norm(torch.linspace(0.5, 1.5, hidden.shape[1]).to(hidden), 1e-6)
    count = torch.tensor([0, num_real], dtype=torch.int32, device=hidden.device)[1:]
    return kernels.route(Residual(hidden), norm, router, count, token_ids)


def added(kernels, choices, weights, routing):
    residual = Residual(torch.ones_like(choices.inputs))
    kernels.add_experts(residual, choices, weights, routing)
    return residual.hidden


@pytest.mark.parametrize(("num_tokens", "num_real", "size"), [(1, 1, 72), (2, 0, 72), (7, 5, 512)])
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_matches_the_reference(device, routing, num_tokens, num_real, size):
    router, hidden = random_router(routing, size, device), torch.randn(num_tokens, size, device=device)
    hidden[num_real:] = torch.nan
    ours, expected = (route(kernels, hidden, router, num_real) for kernels in (FAST, REFERENCE))
    assert torch.equal(ours.experts, expected.experts)
    assert (ours.experts[num_real:] == NO_EXPERT).all()
    torch.testing.assert_close(ours.weights, expected.weights)
    torch.testing.assert_close(ours.inputs[:num_real], expected.inputs[:num_real])


@pytest.mark.parametrize("hashed", [False, True])
def test_a_logit_bias_expert_scales_and_a_table_with_repeats_match_the_reference(device, hashed):
    router = replace(
        random_router(ExpertRouting(6, 3, scoring="sqrtsoftplus"), 72, device),
        logit_bias=torch.linspace(-16, 1, 6, device=device),
        expert_scales=torch.rand(6, device=device),
        table=torch.tensor([[0, 1, 0], [5, 2, 3], [4, 4, 4]], device=device).int() if hashed else None,
    )
    hidden, token_ids = torch.randn(4, 72, device=device), torch.tensor([2, 0, 1, -7], device=device)
    ours, expected = (route(kernels, hidden, router, 3, token_ids) for kernels in (FAST, REFERENCE))

    def by_expert(choices):
        return torch.zeros(4, 7, device=device).scatter_add(1, choices.experts.long() + 1, choices.weights)

    torch.testing.assert_close(by_expert(ours), by_expert(expected))
    assert (ours.experts != NO_EXPERT).sum(1).tolist() == ([1, 2, 3, 0] if hashed else [3, 3, 3, 0])


@pytest.mark.parametrize("value", [0.0, torch.nan])
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_ties_and_nans_still_choose_different_experts(device, routing, value):
    hidden = torch.full((1, 64), value, device=device)
    (chosen,) = route(FAST, hidden, random_router(routing, 64, device), 1).experts.tolist()
    assert len(set(chosen) & set(range(routing.num_experts))) == routing.top_k


@pytest.mark.parametrize(
    ("num_tokens", "num_real", "held", "dtype"),
    [
        (1, 1, range(6), torch.bfloat16),
        (2, 1, range(2, 5), torch.float32),
        (9, 0, range(6), torch.bfloat16),
        (9, 7, range(3, 6), torch.float16),
        (40, 39, range(6), torch.float32),
        (70, 66, range(1, 4), torch.bfloat16),
        (300, 290, range(2), torch.bfloat16),
    ],
)
def test_products_match_the_reference(device, num_tokens, num_real, held, dtype):
    routing, size = ExpertRouting(6, 3), 136
    hidden = torch.randn(num_tokens, size, device=device).to(dtype)
    hidden[num_real:] = torch.nan
    choices = route(REFERENCE, hidden, random_router(routing, size, device, dtype), num_real)
    weights = random_experts(held, size, 72, device, dtype)
    ours, expected = (added(kernels, choices, weights, routing) for kernels in (FAST, REFERENCE))
    torch.testing.assert_close(ours, expected, atol=max(4 * torch.finfo(dtype).eps, 1e-5), rtol=0)
    assert (ours[num_real:] == 1).all()


def random_quantised(shape, bits, group_size, ordered, device):
    """With an order, the last group is half padding."""
    num_groups = -(-shape[2] // group_size)
    weight = Quantised.empty(shape, num_groups, group_size, bits=bits, ordered=ordered, device=device)
    for expert in map(weight.__getitem__, range(len(weight))):
        codes = torch.randint(16 if bits == 4 else 64, (shape[1], weight.num_slots), device=device).byte()
        scales = (torch.rand(shape[1], num_groups, device=device) * bits**2 / 400).bfloat16().float()
        zeros = torch.randint_like(scales, 6, 10).byte() if bits == 4 else None
        signs = 0 if bits == 4 else torch.randint_like(codes, 2) << 7
        expert.fill(slice(None), codes | signs, scales, zeros)
        if ordered:
            order = torch.randperm(weight.num_slots, device=device)
            expert.order.copy_(order.where(order < shape[2], -1))
    return weight


@pytest.mark.parametrize("num_tokens", [1, 40])
@pytest.mark.parametrize(("bits", "group_size", "ordered"), [(8, 32, False), (4, 32, False), (4, 64, True)])
def test_quantised_products_match_the_dequantised(device, bits, group_size, ordered, num_tokens):
    routing, held, dtype = ExpertRouting(4, 3), range(1, 4), torch.bfloat16
    hidden = torch.randn(num_tokens, 160, device=device).to(dtype)
    choices = route(REFERENCE, hidden, random_router(routing, 160, device, dtype), num_tokens)
    matrices = [
        random_quantised(shape, bits, group_size, ordered, device) for shape in ((3, 192, 160), (3, 160, 96))
    ]
    ours = added(FAST, choices, ExpertWeights(held, *matrices), routing).float()
    plain = ExpertWeights(held, *(matrix.dequantise(dtype) for matrix in matrices))
    expected = added(REFERENCE, choices, plain, routing).float()
    torch.testing.assert_close(ours, expected, atol=0.03, rtol=0.01)


def test_narrow_tiles_are_sorted_after_the_wide(device):
    counts = torch.tensor([3, 0, 8, 21, 12, 4], device=device)
    experts = torch.arange(6, device=device).repeat_interleave(counts)[torch.randperm(48), None].int()
    inputs = torch.randn(48, 16, device=device)
    ordered, groups = sort_by_expert(inputs, list_by_expert(experts, range(6)), 8, few_tokens=4)
    targets = groups.targets[: 8 * 8]
    present = targets >= 0
    assert groups.num_tiles.tolist() == [8, 5]
    assert groups.experts[:8].tolist() == [2, 3, 3, 3, 4, 0, 4, 5]
    assert present.view(8, 8).sum(1).tolist() == [8, 8, 8, 5, 8, 3, 4, 4]
    assert sorted(targets[present].tolist()) == list(range(48))
    assert torch.equal(experts[targets[present], 0], groups.experts[:8].repeat_interleave(8)[present])
    assert torch.equal(ordered[: 8 * 8][present], inputs[targets[present]])


def check_fp4_experts(device, form, routing, held, size, inner_size, activation, dtype, token_counts):
    shapes = (len(held), activation.parts * inner_size, size), (len(held), size, inner_size)
    matrices = [random_weights(shape, form, device, dtype) for shape in shapes]
    biases = [torch.randn(shape[:2], device=device).to(dtype) / 4 for shape in shapes]
    weights = ExpertWeights(held, *matrices, activation, *biases)
    wide = (
        torch.stack([matrix[index].dequantise(dtype) for index in range(len(held))]) for matrix in matrices
    )
    plain, router = (
        ExpertWeights(held, *wide, activation, *biases),
        random_router(routing, size, device, dtype),
    )
    for num_tokens in token_counts:
        hidden, num_real = (
            torch.randn(num_tokens, size, device=device).to(dtype),
            num_tokens - num_tokens // 9,
        )
        hidden[num_real:] = torch.nan
        choices = route(REFERENCE, hidden, router, num_real)
        ours, expected = added(FAST, choices, weights, routing), added(REFERENCE, choices, plain, routing)
        assert ((ours - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).max() < 0.01, (
            num_tokens
        )
        if ours.is_cuda:  # a race may be too small an error for the tolerance
            assert torch.equal(ours, added(FAST, choices, weights, routing))


@pytest.mark.parametrize(("form", "activation"), [("mxfp4", SWIGLU), ("nvfp4", RELU2)])
def test_4_bit_floats_match_the_dequantised(device, form, activation):
    check_fp4_experts(
        device, form, ExpertRouting(3, 2), range(1, 3), 160, 32, activation, torch.bfloat16, [1, 10]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        (
            "mxfp4",
            ExpertRouting(32, 4),
            range(32),
            2880,
            2880,
            Activation("silu", 7.0, 1.702, 1.0),
            torch.bfloat16,
        ),
        ("mxfp4", ExpertRouting(8, 4), range(8), 2880, 736, SWIGLU, torch.float16),
        ("nvfp4", ExpertRouting(32, 6), range(16, 32), 2688, 1856, RELU2, torch.bfloat16),
    ],
    ids=["gpt-oss-20b", "a quarter of gpt-oss", "half of Nemotron 3 Nano"],
)
def test_4_bit_floats_match_at_published_widths(device, case):
    check_fp4_experts(device, *case, [1, 3, 20, 60, 128, 900])


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "ordered"), [(8, False), (4, False), (4, True)])
def test_quantised_products_match_at_real_widths_with_partly_filled_tiles(device, bits, ordered):
    routing, dtype = ExpertRouting(16, 8), torch.bfloat16
    router = random_router(routing, 2048, device, dtype)
    shapes = (16, 1536, 2048), (16, 2048, 768)
    matrices = [random_quantised(shape, bits, 128, ordered, device) for shape in shapes]
    plain = ExpertWeights(range(16), *(matrix.dequantise(dtype) for matrix in matrices))
    for num_tokens, num_real in ((1, 1), (4, 3), (24, 17), (80, 65), (300, 290)):
        hidden = torch.randn(num_tokens, 2048, device=device).to(dtype)
        hidden[num_real:] = torch.nan
        choices = route(REFERENCE, hidden, router, num_real)
        ours = added(FAST, choices, ExpertWeights(range(16), *matrices), routing).float()
        expected = added(REFERENCE, choices, plain, routing).float()
        assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(
    ("model", "size", "inner_size"), [("DeepSeek-V3", 7168, 2048), ("Qwen3-Next", 2048, 512)]
)
def test_a_whole_published_layer_matches_the_reference(device, model, size, inner_size, bits):
    """Offsets into DeepSeek's experts pass 2**32 elements."""
    routing, dtype = ROUTINGS[model], torch.bfloat16
    held, router = (
        range(routing.num_experts + routing.num_shared),
        random_router(routing, size, device, dtype),
    )
    shapes = (len(held), 2 * inner_size, size), (len(held), size, inner_size)
    plain = [torch.empty(shape, device=device, dtype=dtype).normal_(0, shape[2] ** -0.5) for shape in shapes]
    matrices = plain
    if bits < 16:
        matrices = [random_quantised(shape, bits, 128, False, device) for shape in shapes]
        for matrix, twin in zip(matrices, plain, strict=True):
            for expert in held:
                twin[expert] = matrix[expert].dequantise(dtype)
    for num_tokens, num_real in ((1, 1), (24, 17), (1100, 1090)):
        hidden = torch.randn(num_tokens, size, device=device).to(dtype)
        choices, exact = (route(kernels, hidden, router, num_real) for kernels in (FAST, REFERENCE))
        # Rounding may swap two experts whose scores nearly tie.
        assert (choices.experts.sort().values == exact.experts.sort().values).all(1).float().mean() > 0.85
        ours = added(FAST, exact, ExpertWeights(held, *matrices), routing).float()
        expected = added(REFERENCE, exact, ExpertWeights(held, *plain), routing).float()
        assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_every_tile_gives_quantised_experts_the_same_bits(device, bits):
    """A race between unpacking and the tensor cores is too small an error for a tolerance to show."""
    routing, dtype = ExpertRouting(128, 8), torch.bfloat16
    shapes = (128, 1536, 2048), (128, 2048, 768)
    weights = ExpertWeights(
        range(128), *(random_quantised(shape, bits, 128, False, device) for shape in shapes)
    )
    hidden = torch.randn(2048, 2048, device=device).to(dtype)
    whole = route(REFERENCE, hidden, random_router(routing, 2048, device, dtype), len(hidden))

    def in_steps(count):
        steps = zip(
            *(field.split(count) for field in (whole.inputs, whole.experts, whole.weights)), strict=True
        )
        return torch.cat([added(DETERMINISTIC, Choices(*step), weights, routing) for step in steps])

    first, *others = map(in_steps, (64, 512, 2048, 2048))
    assert all(torch.equal(first, other) for other in others)


def test_deterministic_results_do_not_depend_on_the_other_tokens(device):
    routing, dtype = ExpertRouting(4, 2), torch.bfloat16
    router, weights = (
        random_router(routing, 128, device, dtype),
        random_experts(range(4), 128, 64, device, dtype),
    )
    hidden = torch.randn(100, 128, device=device).to(dtype)
    first, *others = (
        added(DETERMINISTIC, route(DETERMINISTIC, hidden[-count:], router, count), weights, routing)[-1]
        for count in (1, 20, 100)
    )
    assert all(torch.equal(first, other) for other in others)


def test_the_shared_gate_matches_the_reference(device):
    inputs, gate = torch.randn(3, 72, device=device), normal(1, 72, device=device)
    ours = torch.randn(3, 40, device=device)
    expected = ours.clone()
    FAST.apply_gate(ours, inputs, gate)
    REFERENCE.apply_gate(expected, inputs, gate)
    torch.testing.assert_close(ours, expected)


def launch_every_variant():
    routing, dtype = ExpertRouting(16, 4, scoring="sigmoid", num_groups=4, top_groups=2), torch.bfloat16
    router, weights = (
        random_router(routing, 512, "cpu", dtype),
        random_experts(range(16), 512, 256, "cpu", dtype),
    )
    gate_up = random_quantised(weights.gate_up.shape, bits=4, group_size=128, ordered=True, device="cpu")
    down = random_quantised(weights.down.shape, bits=8, group_size=128, ordered=False, device="cpu")
    quantised = ExpertWeights(weights.held, gate_up, down)
    for count in FAST.variant_token_counts(routing):
        choices = route(FAST, torch.empty(count, 512, dtype=dtype), router, count)
        added(FAST, choices, weights, routing)
        added(FAST, choices, quantised, routing)


@pytest.mark.slow
def test_every_variant_compiles_for_every_card():
    compile_for_cards(launch_every_variant)
