"""A delta net's sizes, and a rank's share of its weights in either of the published layouts."""

from dataclasses import dataclass

import torch

from kvrelay_core.errors import StartupError
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, WeightShard, features
from kvrelay_kernels.delta import DeltaWeights, Projected
from kvrelay_kernels.layers import Norm, Residual

_GPU_HEAD_DIMS = (16, 32, 64, 128)


@dataclass(frozen=True, slots=True)
class DeltaOptions:
    num_key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    width: int  # of the convolution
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


def read_delta_options(config: HfConfig, *, interleaved: bool) -> DeltaOptions:
    num_key_heads = config.integer("linear_num_key_heads")
    group, spare = divmod(config.integer("linear_num_value_heads"), num_key_heads)
    if spare:
        raise config.invalid(
            "linear_num_value_heads", f"a multiple of linear_num_key_heads ({num_key_heads})"
        )
    return DeltaOptions(
        num_key_heads=num_key_heads,
        group=group,
        key_dim=config.integer("linear_key_head_dim"),
        value_dim=config.integer("linear_value_head_dim"),
        width=config.integer("linear_conv_kernel_dim", least=2),
        interleaved=interleaved,
    )


class Projections:
    """A wide one for queries, keys, values and gates, and a narrow one for strengths and decays."""

    def __init__(
        self, parts: Parts, shape: ModelConfig, name: str, options: DeltaOptions, heads: range
    ) -> None:
        outer = shape.hidden_size

        def by_head(module: str, size: int) -> Projection:
            return Projection(f"{name}.{module}", options.num_key_heads * size, outer, features(heads, size))

        self._sizes = [options.key_dim] * 2 + [options.group_values] * 2, [options.group] * 2
        if options.interleaved:
            wide = [by_head("in_proj_qkvz", sum(self._sizes[0]))]
            narrow = [by_head("in_proj_ba", sum(self._sizes[1]))]
        else:
            runs = options.convolved_rows(heads)
            if len(heads) == options.num_key_heads:
                runs = [range(options.convolved_size)]
            wide = [Projection(f"{name}.in_proj_qkv", options.convolved_size, outer, rows) for rows in runs]
            wide.append(by_head("in_proj_z", options.group_values))
            narrow = [by_head("in_proj_b", options.group), by_head("in_proj_a", options.group)]
        self._widths = [len(heads) * sum(sizes) for sizes in self._sizes]
        # Quantised checkpoints mostly leave the narrow one as it is. An odd width would misalign the rows.
        stacks = [wide, narrow] if shape.quantisation or self._widths[1] % 16 else [wide + narrow]
        self._linears = [parts.linear(*stack) for stack in stacks]
        self._num_heads = len(heads)
        self._interleaved = options.interleaved
        self._kernels = parts.layer_kernels

    def __call__(self, residual: Residual, norm: Norm) -> Projected:
        products = [self._kernels.norm_linear(residual, norm, linear) for linear in self._linears]
        if len(products) == 1:
            products = list(products[0].split(self._widths, 1))
        views, by_head = [], (self._num_heads, -1)
        for product, sizes in zip(products, self._sizes, strict=True):
            if self._interleaved:
                views += product.unflatten(1, by_head).split(sizes, 2)
            else:
                kinds = product.split([self._num_heads * size for size in sizes], 1)
                views += [kind.unflatten(1, by_head) for kind in kinds]
        return Projected(*views)


def claim_delta_weights(
    parts: Parts, name: str, options: DeltaOptions, heads: range, eps: float
) -> DeltaWeights:
    if parts.mode.uses_triton and not {options.key_dim, options.value_dim} <= {*_GPU_HEAD_DIMS}:
        raise StartupError(
            f"On a GPU, linear attention heads must have a size among {_GPU_HEAD_DIMS}, but this model's "
            f"have {options.key_dim} and {options.value_dim}. Serve it with --device cpu."
        )
    value_heads, runs = features(heads, options.group), options.convolved_rows(heads)
    stored_shape = options.convolved_size, 1, options.width
    stored = parts.weights.claim(
        *(WeightShard(f"{name}.conv1d.weight", stored_shape, (run,)) for run in runs)
    )
    rate, bias = (
        parts.weights.claim(
            WeightShard(f"{name}.{kind}", (options.num_key_heads * options.group,), (value_heads,)),
            dtype=torch.float32,
        )
        for kind in ("A_log", "dt_bias")
    )
    taps = stored.new_empty(len(value_heads), options.width, options.channels)

    def arrange() -> None:
        query, key, value = stored.split([len(run) for run in runs])
        shared = (part.view(len(heads), -1, options.width) for part in (query, key))
        by_head = [part.repeat_interleave(options.group, 0) for part in shared]
        taps.copy_(torch.cat([*by_head, value.view(len(value_heads), -1, options.width)], 1).mT)
        rate.exp_()

    parts.after_load(arrange)
    return DeltaWeights(taps, rate, bias, parts.norm(f"{name}.norm", options.value_dim, eps))
