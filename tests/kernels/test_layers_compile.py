import pytest
import torch

from kvrelay_kernels.layers import SWIGLU, Linear, Norm, Residual, Rotary, select
from kvrelay_kernels.mode import KernelMode
from testing.triton_targets import compile_for_cards, two_cards_then_the_rest

LARGE, SMALL = (4096, 12288), (576, 1536)  # hidden and intermediate sizes


class Layer:
    """Launches on tensors that have shapes and no contents."""

    def __init__(self, mode, dtype, sizes):
        self.kernels, self.dtype = select(mode), dtype
        self.hidden_size, inner_size = sizes
        self.norm = Norm(self.empty(self.hidden_size), 1e-6)
        self.qkv = Linear(self.empty(48 * 128, self.hidden_size), self.empty(48 * 128))
        self.gate_up = Linear(self.empty(2 * inner_size, self.hidden_size))
        self.down = Linear(self.empty(self.hidden_size, inner_size))

    def empty(self, *shape):
        return torch.empty(shape, dtype=self.dtype, device="meta")

    def expand(self, num_tokens):
        residual = Residual(self.empty(num_tokens, self.hidden_size))
        return residual, self.kernels.norm_activate(residual, self.norm, self.gate_up, SWIGLU)

    def rotate(self, qkv):
        # The runner's inputs are views of one buffer, so their alignment varies.
        positions = torch.empty(2 * len(qkv), dtype=torch.int32)[len(qkv) :]
        rotary = Rotary(self.empty(64, 128).float(), (Norm(self.empty(128), 1e-6),) * 2)
        self.kernels.rotate_and_store(qkv, rotary, positions, positions, self.empty(3, 2, 8, 64, 128))

    def run(self, num_tokens):
        residual, gated = self.expand(num_tokens)
        self.kernels.add_linear(residual, gated, self.down)
        self.kernels.materialize(residual)
        self.kernels.add_linear(residual, gated, self.down)
        self.rotate(self.kernels.norm_linear(residual, self.norm, self.qkv))

    def run_every_variant(self):
        for num_tokens in self.kernels.variant_token_counts([self.qkv, self.gate_up, self.down]):
            self.run(num_tokens)


def launch_each_kernel():
    fast = Layer(KernelMode.FAST, torch.bfloat16, LARGE)
    fast.kernels.embed(torch.empty(1, dtype=torch.int32), fast.empty(8, LARGE[0]))
    fast.rotate(fast.empty(1, 48 * 128))
    for num_tokens in (1, 200):
        fast.expand(num_tokens)
    fast.kernels.add_linear(Residual(fast.empty(32, LARGE[0])), fast.empty(32, LARGE[1]), fast.down)
    Layer(KernelMode.DETERMINISTIC, torch.bfloat16, LARGE).expand(1024)


@pytest.mark.slow
@pytest.mark.parametrize("capabilities", two_cards_then_the_rest())
def test_each_kernel_compiles_for_every_card(capabilities):
    compiled = compile_for_cards(launch_each_kernel, capabilities=capabilities)
    for capability, kernels in compiled.items():
        assert capability != 90 or "_tma_product" in {kernel.name for kernel in kernels}
        for kernel in kernels:
            assert ("griddepcontrol.wait" in kernel.ptx) == (capability >= 90 and kernel.name != "_embed"), (
                kernel.name
            )


def launch_variants(mode, dtype, sizes, every_count=False):
    layer = Layer(mode, dtype, sizes)
    layer.run_every_variant()
    for num_tokens in [*range(1, 1100), *range(1100, 20_000, 61)] if every_count else []:
        layer.run(num_tokens)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.bfloat16, LARGE), (torch.float16, SMALL), (torch.float32, SMALL)]
)
def test_every_variant_fits_every_card_and_warm_up_launches_them_all(mode, dtype, sizes):
    warmed = compile_for_cards(launch_variants, mode, dtype, sizes)
    served = compile_for_cards(launch_variants, mode, dtype, sizes, True, capabilities=[90])
    assert len(served[90]) == len(warmed[90])
