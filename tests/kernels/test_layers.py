"""The Triton layer kernels against their references, which here work in float32."""

import pytest
import torch

from kvrelay_kernels.layers import RELU2, SWIGLU, Linear, Norm, Residual, Rotary, select
from kvrelay_kernels.layers.epilogue import Epilogue
from kvrelay_kernels.layers.methods import GemmTile
from kvrelay_kernels.layers.tma_product import tma_product
from kvrelay_kernels.mode import KernelMode

MODES = [KernelMode.FAST, KernelMode.DETERMINISTIC]
REFERENCE = select(KernelMode.REFERENCE)
RELATIVE_ERROR = {torch.float32: 2e-6, torch.float16: 1.2e-3, torch.bfloat16: 9e-3}


@pytest.fixture
def normal(device):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape, dtype, std=1.0: (std * torch.randn(shape, generator=generator, device=device)).to(
        dtype
    )


def widen(part):
    if isinstance(part, Norm):
        return Norm(part.weight.float(), part.eps)
    if isinstance(part, Linear):
        return Linear(part.weight.float(), None if part.bias is None else part.bias.float())
    return part.to(torch.float32, copy=True)


def assert_rows_close(actual, expected):
    assert actual.shape == expected.shape
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < RELATIVE_ERROR[actual.dtype]


def run_products(kernels, hidden, norm, linear, residual):
    added = Residual(residual.clone())
    kernels.add_linear(added, hidden, linear)
    stored = kernels.norm_linear(Residual(hidden), norm, linear)
    return stored, kernels.norm_activate(Residual(hidden), norm, linear, SWIGLU), kernels.materialize(added)


def random_operands(normal, num_tokens, in_features, num_rows, dtype, bias):
    weight = normal(num_rows, in_features, dtype=dtype, std=in_features**-0.5)
    return (
        normal(num_tokens, in_features, dtype=dtype, std=0.5),
        Norm(normal(in_features, dtype=dtype), eps=0.1),
        Linear(weight, normal(num_rows, dtype=dtype) if bias else None),
        normal(num_tokens, num_rows, dtype=dtype),
    )


def check_products(kernels, operands):
    expected = run_products(REFERENCE, *map(widen, operands))
    for actual, exact in zip(run_products(kernels, *operands), expected, strict=True):
        assert_rows_close(actual, exact)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("num_tokens", "in_features", "num_rows", "dtype", "bias"),
    [
        (1, 512, 128, torch.bfloat16, False),
        (1, 301, 150, torch.float16, True),
        (1, 72, 150, torch.float32, True),
        (3, 512, 400, torch.bfloat16, False),
        (17, 301, 150, torch.float16, True),
        (33, 328, 144, torch.bfloat16, True),
        (70, 128, 144, torch.float16, False),
        (19, 72, 150, torch.float32, True),
    ],
)
def test_products_match_the_reference(normal, mode, num_tokens, in_features, num_rows, dtype, bias):
    check_products(select(mode), random_operands(normal, num_tokens, in_features, num_rows, dtype, bias))


def test_embedding_copies_each_token_s_row(normal, device):
    table = normal(50, 100, dtype=torch.bfloat16)
    token_ids = torch.tensor([3, 49, 0, 7, 7], dtype=torch.int32, device=device)[1:]
    assert torch.equal(select(KernelMode.FAST).embed(token_ids, table).hidden, table[token_ids])


@pytest.mark.parametrize("num_tokens", [1, 5, 20])
def test_a_norm_adds_what_a_split_product_left(normal, num_tokens):
    inputs, _, down, hidden = random_operands(normal, num_tokens, 1024, 100, torch.bfloat16, True)
    _, norm, linear, _ = random_operands(normal, 1, 100, 64, torch.bfloat16, False)
    residual, exact = Residual(hidden), Residual(widen(hidden))
    kernels = select(KernelMode.FAST)
    for _ in range(2):
        kernels.add_linear(residual, inputs, down)
        REFERENCE.add_linear(exact, widen(inputs), widen(down))
    assert (residual.addends is not None) == (num_tokens > 1)

    result = kernels.norm_linear(residual, norm, linear)
    assert_rows_close(result, REFERENCE.norm_linear(exact, widen(norm), widen(linear)))
    assert_rows_close(kernels.materialize(residual), REFERENCE.materialize(exact))


@pytest.mark.parametrize("epilogue", [Epilogue.STORE, Epilogue.ADD, Epilogue(SWIGLU), Epilogue(RELU2)])
@pytest.mark.parametrize("bias", [False, True])
def test_the_copy_engine_product_covers_ragged_edges_and_a_last_short_band(normal, epilogue, bias):
    inputs, _, linear, out = random_operands(normal, 600, 72, 144, torch.bfloat16, bias)
    exact = torch.nn.functional.linear(inputs.float(), linear.weight.float(), widen(linear).bias)
    if epilogue is Epilogue.ADD:
        exact += out
    if epilogue == Epilogue(RELU2):
        exact = exact.relu() ** 2
    if epilogue.gated:
        gate, up = exact.chunk(2, -1)
        exact, out = torch.nn.functional.silu(gate) * up, out[:, :72].contiguous()
    tma_product(inputs, linear, out, epilogue, GemmTile(64, 64, 64, 4, 3))
    assert_rows_close(out, exact)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "page_size", "normed", "dtype"),
    [
        (32, 8, 128, 16, True, torch.bfloat16),
        (9, 3, 64, 32, False, torch.float16),
        (14, 2, 80, 24, True, torch.float32),
    ],
)
def test_rotation_matches_the_reference_and_writes_only_its_slots(
    normal, device, num_heads, num_kv_heads, head_dim, page_size, normed, dtype
):
    positions = torch.tensor([0, 49, 7, 8, 9], dtype=torch.int32, device=device)
    slots = torch.tensor([70, 3 * page_size, 5, page_size - 1, page_size], dtype=torch.int32, device=device)
    qkv = normal(5, (num_heads + 2 * num_kv_heads) * head_dim, dtype=dtype)
    pool = normal(6, 3, 2, num_kv_heads, page_size, head_dim, dtype=dtype)
    table = normal(50, head_dim, dtype=torch.float32)
    norms = tuple(Norm(normal(head_dim, dtype=dtype), eps) for eps in (0.1, 0.3)) if normed else None
    before, exact_pool = widen(pool), widen(pool)

    exact_rotary = Rotary(table, norms and tuple(map(widen, norms)))
    exact = REFERENCE.rotate_and_store(widen(qkv), exact_rotary, positions, slots, exact_pool[:, 1])
    query = select(KernelMode.FAST).rotate_and_store(qkv, Rotary(table, norms), positions, slots, pool[:, 1])

    assert_rows_close(query, exact)
    assert_rows_close(pool, exact_pool)
    assert torch.equal(pool[:, :, 1].float(), exact_pool[:, :, 1])  # values are copied exactly
    untouched = exact_pool == before
    assert torch.equal(pool.float()[untouched], before[untouched])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("in_features", "num_rows"), [(4096, 24576), (12288, 4096), (1024, 1024)])
def test_products_match_the_reference_at_real_sizes(normal, mode, in_features, num_rows):
    kernels = select(mode)
    hidden, norm, linear, residual = random_operands(
        normal, 8192, in_features, num_rows, torch.bfloat16, True
    )
    for num_tokens in (*kernels.variant_token_counts([linear]), 1024):
        check_products(kernels, (hidden[:num_tokens], norm, linear, residual[:num_tokens]))


@pytest.mark.gpu
@pytest.mark.parametrize(("in_features", "num_rows"), [(4096, 24576), (12288, 4096), (1024, 1024)])
def test_deterministic_products_give_the_same_bits_in_any_batch(normal, in_features, num_rows):
    kernels = select(KernelMode.DETERMINISTIC)
    hidden, norm, linear, residual = random_operands(
        normal, 8300, in_features, num_rows, torch.bfloat16, False
    )
    whole = run_products(kernels, hidden, norm, linear, residual)
    for num_tokens in kernels.variant_token_counts([linear]):
        tokens = slice(77, 77 + num_tokens)
        part = run_products(kernels, hidden[tokens], norm, linear, residual[tokens])
        for in_part, in_whole in zip(part, whole, strict=True):
            assert torch.equal(in_part, in_whole[tokens]), num_tokens


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_cpu_product_shows_onednn_few_shapes(monkeypatch):
    """It keeps code for each, which once grew a worker by most of a gigabyte."""
    operator, sizes = torch.ops.mkldnn._linear_pointwise, set()
    product = operator.default
    monkeypatch.setattr(operator, "default", lambda rows, *rest: sizes.add(len(rows)) or product(rows, *rest))
    weight, bias, inputs = torch.randn(8, 16), torch.randn(8), torch.randn(512, 16)
    REFERENCE.process_weights_after_loading(linear := Linear(weight, bias))
    for num_tokens in range(1, len(inputs) + 1):
        residual = Residual(torch.zeros(num_tokens, 8))
        REFERENCE.add_linear(residual, inputs[:num_tokens], linear)
        torch.testing.assert_close(residual.hidden, inputs[:num_tokens] @ weight.T + bias)
    assert 0 < len(sizes) < 64
