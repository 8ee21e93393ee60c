"""What every family of models has. A family's layers read the rest from the config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.rotary import Rope, read_rope
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.interface import Sublayer
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights.quantization import QuantizationConfig, read_quantization

# Takes the layer's number, and the prefix of its tensors' names.
BuildLayer: TypeAlias = Callable[[Parts, "ModelConfig", int, str], Sequence[Sublayer]]


@dataclass(frozen=True, slots=True)
class MtpNames:
    """Where a checkpoint keeps the modules of its multi-token prediction layer."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True, slots=True)
class ModelConfig:
    config: HfConfig  # with the family's defaults
    build_layer: BuildLayer
    vocab_size: int
    hidden_size: int
    num_layers: int
    max_model_len: int
    dtype: torch.dtype  # of the checkpoint
    norm_eps: float
    tied_embeddings: bool
    rope: Rope
    quantisation: QuantizationConfig | None
    trunk: str = "model"  # the prefix of every tensor's name but the head's
    unused: tuple[str, ...] = ()  # prefixes of stored tensors that serving may do without
    mtp: MtpNames | None = None
    norm_offset: float = 0.0  # added to the stored weight of a norm
    embedding_scale: float = 1.0
    logit_scale: float = 1.0


def read_common(
    config: HfConfig, build_layer: BuildLayer, *, rotary_dim: int, partial_rope: bool = False
) -> ModelConfig:
    """With `partial_rope`, the config's partial_rotary_factor says how much of `rotary_dim` turns."""
    _refuse_unsupported(config)
    max_positions = config.integer("max_position_embeddings")
    rope = read_rope(config.rope_parameters(), rotary_dim, max_positions, partial=partial_rope)
    return ModelConfig(
        config=config,
        build_layer=build_layer,
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        num_layers=config.integer("num_hidden_layers"),
        max_model_len=min(rope.max_positions, _plain_attention_len(config) or rope.max_positions),
        dtype=config.dtype(),
        norm_eps=config.number("rms_norm_eps"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        rope=rope,
        quantisation=read_quantization(config.model_name, config.fields),
    )


def _plain_attention_len(config: HfConfig) -> int | None:
    """Qwen's 1M-token models go past their trained length by dual chunk attention, which is not supported."""
    scheme = config.fields.get("dual_chunk_attention_config")
    if not scheme:
        return None
    if not isinstance(scheme, dict):
        raise config.invalid("dual_chunk_attention_config", "a JSON object")
    return HfConfig(config.model_name, scheme).integer("original_max_position_embeddings")


def _refuse_unsupported(config: HfConfig) -> None:
    name, fields = config.model_name, config.fields
    if fields.get("is_causal") is False:
        raise StartupError(f"{name} sets is_causal to false; only causal models are supported.")
    if fields["hidden_act"] not in ("silu", "swish"):
        raise StartupError(f"{name} has the activation {fields['hidden_act']!r}; only silu is supported.")
