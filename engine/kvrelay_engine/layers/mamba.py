"""Mamba-2: a selective state space model, whose memory of a sequence has a fixed size."""

from dataclasses import dataclass

import torch

from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.layers.linear import ColumnParallelLinear, RowParallelLinear
from kvrelay_engine.layers.norm import Normed
from kvrelay_engine.layers.recurrent import RecurrentMemory
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard, features
from kvrelay_kernels import mamba
from kvrelay_kernels.layers import Norm, Residual
from kvrelay_kernels.mamba import SLICE, Drafts, MambaMemory, MambaWeights, Pending, Projected

_GPU_STATE_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True, slots=True)
class MambaConfig:
    hidden_size: int
    num_groups: int  # of heads that share B, C and a norm
    group: int  # heads in each
    head_dim: int
    state_size: int
    width: int  # of the convolution
    norm_eps: float
    conv_bias: bool = True
    bias: bool = False  # of the two projections

    @property
    def num_heads(self) -> int:
        return self.num_groups * self.group

    @property
    def group_features(self) -> int:
        return self.group * self.head_dim

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def group_channels(self) -> int:
        return self.group_features + 2 * self.state_size

    @property
    def channels(self) -> int:
        return self.num_groups * self.group_channels

    def channels_by_group(self, groups: range, first: int = 0) -> list[range]:
        """Each group's x, B and C, where a checkpoint has every x from `first` on, then every B, then C."""
        b_first = first + self.inner_size
        c_first = b_first + self.num_groups * self.state_size
        runs = (first, self.group_features), (b_first, self.state_size), (c_first, self.state_size)
        return [range(at + group * size, at + (group + 1) * size) for group in groups for at, size in runs]


class MambaMixer(Layer):
    """add_to += out_proj(norm(scan(conv(x, B, C), dt) * silu(z))), where z, x, B, C, dt = in_proj(input)

    A rank holds whole groups, so that neither the norm nor a hand-off has to join parts of one.
    """

    def __init__(self, build: BuildContext, prefix: str, layer_index: int, config: MambaConfig) -> None:
        super().__init__(build, prefix)
        if build.mode.uses_triton and (config.head_dim % SLICE or config.state_size not in _GPU_STATE_SIZES):
            raise StartupError(
                f"On a GPU, Mamba heads must have a size that is a multiple of {SLICE} and a state size "
                f"among {_GPU_STATE_SIZES}, but this model's have {config.head_dim} and "
                f"{config.state_size}. Serve it with --device cpu."
            )
        groups = build.mesh.tensor.share(config.num_groups, "groups of Mamba heads")
        heads, inner = features(groups, config.group), features(groups, config.group_features)
        channels, dt_first = len(groups) * config.group_channels, config.inner_size + config.channels
        dt = range(dt_first + heads.start, dt_first + heads.stop)
        projections = (
            Projection(f"{prefix}.in_proj", dt_first + config.num_heads, config.hidden_size, rows)
            for rows in (inner, *config.channels_by_group(groups, config.inner_size), dt)
        )
        self.in_proj = ColumnParallelLinear(build, f"{prefix}.in_proj", *projections, bias=config.bias)
        self.weights = MambaWeights(
            self.new_parameter("conv_taps", (config.width, channels), build.dtype),
            self.new_parameter("conv_bias", (channels,), build.dtype),
            self.new_parameter("decay_rate", (len(heads),), torch.float32),
            self.new_parameter("dt_bias", (len(heads),), torch.float32),
            self.new_parameter("skip", (len(heads),), torch.float32),
            Norm(self.new_parameter("norm_weight", (len(inner),), build.dtype), config.norm_eps),
        )
        output = Projection(f"{prefix}.out_proj", config.hidden_size, config.inner_size, columns=inner)
        self.out_proj = RowParallelLinear(build, output, bias=config.bias)
        self._memory = RecurrentMemory.shared(build, config, lambda: _memory(build, config, groups))
        self._index = self._memory.declare(build.caches, layer_index)
        self._config, self._groups, self._widths = config, groups, [len(inner), channels, len(heads)]
        self._kernels = mamba.select(build.mode)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        plan = ctx.shared(MambaMixer, lambda: self._kernels.plan(ctx.batch))
        projected = Projected(*self.in_proj(x).split_with_sizes(self._widths, 1))
        held = self._memory.of_layer(ctx, self._index)
        self.out_proj(self._kernels.mix(projected, self.weights, *held, plan), add_to)

    def rehearse(self, ctx: ForwardContext) -> None:
        if self._index == 0:
            self._memory.rehearse(ctx.caches)

    def request_weights(self, loader: WeightLoader) -> None:
        config, weights = self._config, self.weights

        def copy(into: torch.Tensor, name: str, shape: tuple[int, ...], *runs: range) -> None:
            loader.copy(into, *(WeightShard(f"{self.prefix}.{name}", shape, (run,)) for run in runs))

        heads, inner = features(self._groups, config.group), features(self._groups, config.group_features)
        for name, into in (("A_log", weights.decay_rate), ("dt_bias", weights.dt_bias), ("D", weights.skip)):
            copy(into, name, (config.num_heads,), heads)
        loader.after_load(weights.decay_rate.exp_)
        copy(weights.norm.weight, "norm.weight", (config.inner_size,), inner)

        channels = config.channels_by_group(self._groups)
        stored = weights.taps.new_empty(len(weights.conv_bias), 1, config.width)
        copy(stored, "conv1d.weight", (config.channels, 1, config.width), *channels)
        loader.after_load(lambda: weights.taps.copy_(stored[:, 0].T))
        if config.conv_bias:
            copy(weights.conv_bias, "conv1d.bias", (config.channels,), *channels)
        else:
            loader.after_load(weights.conv_bias.zero_)


def _memory(build: BuildContext, config: MambaConfig, groups: range) -> RecurrentMemory:
    """A cache's "heads" are the groups. The window has a plane for each of its tokens."""
    cells, planes = config.group_features * config.state_size, config.width - 1
    state = KVCacheSpec("ssm state", groups, cells, torch.float32, recurrent=True)
    window = KVCacheSpec("conv state", groups, config.group_channels, build.dtype, planes, recurrent=True)
    shapes = {state: (-1, config.head_dim, config.state_size), window: (planes, -1)}
    return RecurrentMemory(shapes, mamba.select(build.mode), MambaMemory, Pending.beside, Drafts.beside)
