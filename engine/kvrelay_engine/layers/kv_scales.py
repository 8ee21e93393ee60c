"""The scales that a checkpoint was calibrated with for an FP8 KV cache."""

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.base import BuildContext, Layer
from kvrelay_engine.weights import WeightLoader, WeightShard
from kvrelay_engine.weights.checkpoint import Checkpoint
from kvrelay_kernels.fp8 import FP8

# Where tools put the scale of {} = k or v, under an attention module. The first that exists is used.
_SPELLINGS = (
    "{0}_scale",  # llm-compressor
    "attn.{0}_scale",  # vLLM's own parameters
    "{0}_proj.{0}_scale",  # ModelOpt
    "qkv_proj.{0}_scale",
    "{0}_proj.output_scale",  # Quark, and early llm-compressor
    "kv_scale",  # AutoFP8, with one for both
)
# Queries and softmax weights are never rounded to FP8, and FP8 has no zero point.
_UNUSED = (
    "q_scale", "attn.q_scale", "q_proj.output_scale", "prob_scale", "prob_output_scale",
    "q_zero_point", "k_zero_point", "v_zero_point",
)  # fmt: skip


class KVScales(Layer):
    """One attention layer's scales. KV is divided by them as it is stored, and multiplied as it is read."""

    def __init__(
        self, build: BuildContext, prefix: str, num_heads: int, heads: range, *, latent: bool = False
    ) -> None:
        """A latent entry gives both keys and values, so it takes the larger of their scales."""
        super().__init__(build, prefix)
        self._num_heads, self._heads, self._latent = num_heads, heads, latent
        self._applies = build.kv_dtype == FP8
        # float32 [2, len(heads)], or [1] for a latent. None if the cache is unscaled.
        self.values: Tensor | None = None
        if self._applies and build.loader is not None and (self._read(build.loader.checkpoint) != 1).any():
            self.values = self.new_parameter("kv_scales", (1,) if latent else (2, len(heads)), torch.float32)

    def request_weights(self, loader: WeightLoader) -> None:
        names = {*_UNUSED, *(spelling.format(kind) for spelling in _SPELLINGS for kind in "kv")}
        loader.checkpoint.skip(*(f"{self.prefix}.{name}" for name in names))
        if not self._applies:
            return
        scales, values = self._read(loader.checkpoint), self.values
        if bool((scales != 1).any()) != (values is not None):
            raise StartupError(
                f"{self.prefix} has KV scales in only one of {loader.checkpoint.folder} and the weights that "
                "it would replace. Calibrate both alike, or start the worker on it."
            )
        if values is not None:
            own = scales if self._latent else scales[:, self._heads]
            loader.after_load(lambda: values.copy_(own))

    def _read(self, checkpoint: Checkpoint) -> Tensor:
        """For all heads. If only keys or only values have a scale, it serves for both."""
        found = []
        for kind in "kv":
            names = (f"{self.prefix}.{spelling.format(kind)}" for spelling in _SPELLINGS)
            if name := next(filter(checkpoint.__contains__, names), None):
                found.append(self._read_one(checkpoint, name))
        scales = torch.stack([found[0], found[-1]]) if found else torch.ones(2, self._num_heads)
        return scales.max()[None] if self._latent else scales

    def _read_one(self, checkpoint: Checkpoint, name: str) -> Tensor:
        scales = checkpoint.peek(WeightShard(name, checkpoint.stored(name).shape)).float().flatten()
        if len(scales) not in (1, self._num_heads) or not (scales.isfinite() & (scales > 0)).all():
            raise StartupError(
                f"{name} in {checkpoint.folder} must be one positive number, or one for each of "
                f"{self._num_heads} KV heads. Calibrate the model again, or use --kv-cache-dtype auto."
            )
        return scales.expand(self._num_heads)
