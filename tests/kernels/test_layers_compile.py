import pytest
import torch

from kvrelay_kernels.layers import Linear, Norm, Residual, Rotary, select
from kvrelay_kernels.mode import KernelMode
from tests.support.triton_targets import CARDS, compile_for_cards

LARGE, SMALL = (4096, 12288), (576, 1536)  # hidden and intermediate sizes


def launch_layers(mode, dtype, sizes, token_counts=None):
    kernels, (hidden_size, inner_size) = select(mode), sizes

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    norm, head_norm = Norm(empty(hidden_size), 1e-6), Norm(empty(128), 1e-6)
    rotary = Rotary(empty(64, 128, dtype=torch.float32), (head_norm, head_norm))
    qkv = Linear(empty(48 * 128, hidden_size), empty(48 * 128))
    gate_up, down = Linear(empty(2 * inner_size, hidden_size)), Linear(empty(hidden_size, inner_size))
    for num_tokens in token_counts or kernels.variant_token_counts([qkv, gate_up, down]):
        residual = Residual(empty(num_tokens, hidden_size))
        # The runner's inputs are views of one buffer, so their alignment varies.
        positions = torch.empty(2 * num_tokens, dtype=torch.int32)[num_tokens:]
        kernels.add_linear(residual, kernels.norm_swiglu(residual, norm, gate_up), down)
        heads = kernels.norm_linear(residual, norm, qkv)
        kernels.rotate_and_store(heads, rotary, positions, positions, empty(3, 2, 8, 64, 128))


@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
@pytest.mark.parametrize("capability", CARDS)
def test_the_largest_tiles_compile_and_fit(mode, capability):
    counts = (1, 64, 1024) if mode is KernelMode.FAST else (1024,)
    compile_for_cards(launch_layers, mode, torch.bfloat16, LARGE, counts, capabilities=[capability])


@pytest.mark.slow
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.bfloat16, LARGE), (torch.float16, SMALL), (torch.float32, SMALL)]
)
def test_every_variant_compiles_and_fits(mode, dtype, sizes):
    compile_for_cards(launch_layers, mode, dtype, sizes)
