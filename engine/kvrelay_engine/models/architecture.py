"""A model's shape and features, in the same terms for every family."""

from dataclasses import dataclass

import torch

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.models.config_file import Config, read_config
from kvrelay_engine.models.families import FAMILIES, Family, Features
from kvrelay_engine.models.rope import Rope, read_rope


@dataclass(frozen=True, slots=True)
class Architecture:
    name: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_model_len: int
    dtype: torch.dtype  # of the checkpoint
    norm_eps: float
    tied_embeddings: bool
    rope: Rope
    features: Features


def read_architecture(source: ModelSource) -> Architecture:
    config = read_config(source)
    family = _find_family(config)
    config = config.with_defaults(family.defaults)
    _refuse_unsupported(config)

    hidden_size, num_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    num_kv_heads = config.optional_integer("num_key_value_heads") or num_heads
    if num_heads % num_kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})")
    config = config.with_defaults({"head_dim": hidden_size // num_heads})
    head_dim = config.optional_integer("head_dim") or hidden_size // num_heads
    if head_dim % 2:
        raise config.invalid("head_dim", "even")
    rope = read_rope(config.rope_parameters(), head_dim, config.integer("max_position_embeddings"))
    return Architecture(
        name=family.name,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        num_layers=config.integer("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_model_len=min(rope.max_positions, _plain_attention_len(config) or rope.max_positions),
        dtype=config.dtype(),
        norm_eps=config.number("rms_norm_eps"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        rope=rope,
        features=family.read_features(config),
    )


def _find_family(config: Config) -> Family:
    model_type, classes = config.fields.get("model_type"), config.fields.get("architectures")
    family = FAMILIES.get(str(model_type))
    if family is None or (classes and classes != [family.name]):
        supported = ", ".join(known.name for known in FAMILIES.values())
        raise StartupError(
            f"{config.model_name} has the architecture {classes or '(unnamed)'} and model_type "
            f"{model_type!r}, which is not supported. Use one of {supported}."
        )
    return family


def _plain_attention_len(config: Config) -> int | None:
    """Qwen's 1M-token models go past their trained length by dual chunk attention, which is not supported."""
    scheme = config.fields.get("dual_chunk_attention_config")
    if not scheme:
        return None
    if not isinstance(scheme, dict):
        raise config.invalid("dual_chunk_attention_config", "a JSON object")
    return Config(config.model_name, scheme).integer("original_max_position_embeddings")


def _refuse_unsupported(config: Config) -> None:
    name, fields = config.model_name, config.fields
    if scheme := fields.get("quantization_config") or fields.get("quantization"):
        method = scheme.get("quant_method", scheme) if isinstance(scheme, dict) else scheme
        raise StartupError(
            f"{name} is quantised ({method}), which is not supported. "
            "Use the model's bfloat16, float16 or float32 checkpoint."
        )
    if fields.get("is_causal") is False:
        raise StartupError(f"{name} sets is_causal to false; only causal models are supported.")
    if fields["hidden_act"] not in ("silu", "swish"):
        raise StartupError(f"{name} has the activation {fields['hidden_act']!r}; only silu is supported.")
