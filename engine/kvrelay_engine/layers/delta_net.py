"""The gated delta net: linear attention, whose memory of a sequence has a fixed size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.layers.linear import ColumnParallelLinear, RowParallelLinear
from kvrelay_engine.layers.norm import Normed, RMSNorm
from kvrelay_engine.layers.recurrent import RecurrentMemory
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard, features
from kvrelay_kernels import delta
from kvrelay_kernels.delta import DeltaMemory, DeltaWeights, Drafts, Pending, Projected
from kvrelay_kernels.layers import Residual

_GPU_HEAD_DIMS = (16, 32, 64, 128)


@dataclass(frozen=True, slots=True)
class DeltaNetConfig:
    hidden_size: int
    num_key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    width: int  # of the convolution
    norm_eps: float
    interleaved: bool  # the projections' rows are ordered by key head, and not by kind

    @property
    def group_values(self) -> int:
        return self.group * self.value_dim

    @property
    def value_size(self) -> int:
        return self.num_key_heads * self.group_values

    @property
    def channels(self) -> int:
        return 2 * self.key_dim + self.value_dim

    @property
    def convolved_size(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.value_size

    def convolved_rows(self, heads: range) -> list[range]:
        """Those of these key heads, where all queries come first, then all keys, then all values."""
        key_size = self.num_key_heads * self.key_dim
        runs = (0, self.key_dim), (key_size, self.key_dim), (2 * key_size, self.group_values)
        return [range(first + heads.start * size, first + heads.stop * size) for first, size in runs]


class GatedDeltaNet(Layer):
    """add_to += out_proj(norm(delta_rule(conv(in_proj(x)))) * silu(gate))"""

    def __init__(self, build: BuildContext, prefix: str, layer_index: int, config: DeltaNetConfig) -> None:
        super().__init__(build, prefix)
        if build.mode.uses_triton and not {config.key_dim, config.value_dim} <= {*_GPU_HEAD_DIMS}:
            raise StartupError(
                f"On a GPU, linear attention heads must have a size among {_GPU_HEAD_DIMS}, but this model's "
                f"have {config.key_dim} and {config.value_dim}. Serve it with --device cpu."
            )
        heads = build.mesh.tensor.share(config.num_key_heads, "linear attention key heads")
        num_value_heads, values = len(heads) * config.group, features(heads, config.group_values)
        self.in_proj = DeltaNetProjections(build, prefix, config, heads)
        self.norm = RMSNorm(build, f"{prefix}.norm", config.value_dim, config.norm_eps)
        self.weights = DeltaWeights(
            self.new_parameter("conv_taps", (num_value_heads, config.width, config.channels), build.dtype),
            self.new_parameter("decay_rate", (num_value_heads,), torch.float32),
            self.new_parameter("dt_bias", (num_value_heads,), torch.float32),
            self.norm.norm,
        )
        self.out_proj = RowParallelLinear(
            build, Projection(f"{prefix}.out_proj", config.hidden_size, config.value_size, columns=values)
        )
        self._memory = RecurrentMemory.shared(build, config, lambda: _memory(build, config, heads))
        self._index = self._memory.declare(build.caches, layer_index)
        self._config, self._heads, self._kernels = config, heads, delta.select(build.mode)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        plan = ctx.shared(GatedDeltaNet, lambda: self._kernels.plan(ctx.batch))
        held = self._memory.of_layer(ctx, self._index)
        self.out_proj(self._kernels.mix(self.in_proj(x), self.weights, *held, plan), add_to)

    def rehearse(self, ctx: ForwardContext) -> None:
        if self._index == 0:
            self._memory.rehearse(ctx.caches)

    def request_weights(self, loader: WeightLoader) -> None:
        config, weights = self._config, self.weights
        value_heads, runs = features(self._heads, config.group), config.convolved_rows(self._heads)
        for name, into in (("A_log", weights.decay_rate), ("dt_bias", weights.decay_bias)):
            shape = (config.num_key_heads * config.group,)
            loader.copy(into, WeightShard(f"{self.prefix}.{name}", shape, (value_heads,)))
        loader.after_load(weights.decay_rate.exp_)

        stored = weights.taps.new_empty(sum(map(len, runs)), 1, config.width)
        conv_shape = config.convolved_size, 1, config.width
        loader.copy(
            stored, *(WeightShard(f"{self.prefix}.conv1d.weight", conv_shape, (run,)) for run in runs)
        )
        loader.after_load(lambda: self._fill_taps(*stored.split([len(run) for run in runs])))

    def _fill_taps(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Gives each value head its own copy of the query and key taps of its group."""
        taps, width = self.weights.taps, self._config.width
        shared = (part.view(len(self._heads), -1, width) for part in (query, key))
        by_head = [part.repeat_interleave(self._config.group, 0) for part in shared]
        taps.copy_(torch.cat([*by_head, value.view(len(taps), -1, width)], 1).mT)


class DeltaNetProjections(Layer):
    """A wide projection for queries, keys, values and gates, and a narrow one for strengths and decays."""

    def __init__(self, build: BuildContext, net_prefix: str, config: DeltaNetConfig, heads: range) -> None:
        super().__init__(build, f"{net_prefix}.in_proj")

        def by_head(kinds: str, size: int) -> Projection:
            num_rows = config.num_key_heads * size
            return Projection(f"{self.prefix}_{kinds}", num_rows, config.hidden_size, features(heads, size))

        self._sizes = [config.key_dim] * 2 + [config.group_values] * 2, [config.group] * 2
        if config.interleaved:
            wide, narrow = [by_head("qkvz", sum(self._sizes[0]))], [by_head("ba", sum(self._sizes[1]))]
        else:
            size = config.convolved_size
            runs = [range(size)] if len(heads) == config.num_key_heads else config.convolved_rows(heads)
            wide = [Projection(f"{self.prefix}_qkv", size, config.hidden_size, rows) for rows in runs]
            wide.append(by_head("z", config.group_values))
            narrow = [by_head("b", config.group), by_head("a", config.group)]
        self._widths = [len(heads) * sum(sizes) for sizes in self._sizes]
        # Quantised checkpoints mostly leave the narrow one as it is. An odd width would misalign the rows.
        apart = build.quantises_to_fp8 or (build.loader and build.loader.quantization) or self._widths[1] % 16
        stacks = {"qkvz": wide, "ba": narrow} if apart else {"qkvzba": wide + narrow}
        self.linears = nn.ModuleDict(
            {
                kinds: ColumnParallelLinear(build, f"{self.prefix}_{kinds}", *stack)
                for kinds, stack in stacks.items()
            }
        )
        self._num_heads, self._interleaved = len(heads), config.interleaved

    def forward(self, x: Normed) -> Projected:
        # Tensor.split and Tensor.unflatten are Python wrappers, which an eager step would notice here.
        products: Sequence[Tensor] = [linear(x) for linear in self.linears.values()]
        if len(products) == 1:
            products = products[0].split_with_sizes(self._widths, 1)
        views: list[Tensor] = []
        by_head = self._num_heads, -1
        for product, sizes in zip(products, self._sizes, strict=True):
            if self._interleaved:
                views += torch.unflatten(product, 1, by_head).split_with_sizes(sizes, 2)
            else:
                kinds = product.split_with_sizes([self._num_heads * size for size in sizes], 1)
                views += [torch.unflatten(kind, 1, by_head) for kind in kinds]
        return Projected(*views)


def _memory(build: BuildContext, config: DeltaNetConfig, heads: range) -> RecurrentMemory:
    state, window = (config.key_dim, config.value_dim), (config.width - 1, config.channels)
    shapes = {
        KVCacheSpec(name, heads, config.group * math.prod(shape), dtype, recurrent=True): (-1, *shape)
        for name, shape, dtype in (("state", state, torch.float32), ("window", window, build.dtype))
    }
    return RecurrentMemory(shapes, delta.select(build.mode), DeltaMemory, Pending.beside, Drafts.beside)
