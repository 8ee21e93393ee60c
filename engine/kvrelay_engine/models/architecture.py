"""A model's shape and features, in the same terms for every family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.models.config_file import parse_fields, read_fields
from kvrelay_engine.models.rope import Rope, check_rope_type, read_rope


@dataclass(frozen=True, slots=True)
class Features:
    """Where the families differ."""

    windows: tuple[int | None, ...]  # for each layer, how many tokens it sees; None for all
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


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


def _llama(config: Any) -> Features:
    return Features(
        windows=(None,) * config.num_hidden_layers,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _mistral(config: Any) -> Features:
    if getattr(config, "layer_types", None):
        return Features(_windows_by_layer_type(config))
    return Features(windows=(config.sliding_window,) * config.num_hidden_layers)


def _qwen2(config: Any) -> Features:
    return Features(_windows_by_layer_type(config), qkv_bias=True)


def _qwen3(config: Any) -> Features:
    bias = config.attention_bias
    return Features(_windows_by_layer_type(config), qkv_bias=bias, output_bias=bias, qk_norm=True)


def _windows_by_layer_type(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    for layer_type in config.layer_types:
        if layer_type not in windows:
            raise StartupError(f"The layer type {layer_type!r} is not supported, only {', '.join(windows)}.")
        if layer_type == "sliding_attention" and config.sliding_window is None:
            raise StartupError(
                "The config has sliding_attention layers but no window. "
                "Set sliding_window and use_sliding_window with --hf-overrides."
            )
    return tuple(windows[layer_type] for layer_type in config.layer_types)


# By model_type: the class that a checkpoint must have been saved from, and how to read its features.
_FAMILIES: dict[str, tuple[str, Callable[[Any], Features]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "mistral": ("MistralForCausalLM", _mistral),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
}


def read_architecture(source: ModelSource) -> Architecture:
    fields = read_fields(source)
    _refuse_unsupported(source, fields)
    config = parse_fields(source, fields)
    name, read_features = _FAMILIES[config.model_type]
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"{source.name} has the activation {config.hidden_act!r}; only silu is supported.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // max(config.num_attention_heads, 1)
    rope = read_rope(config.rope_parameters, head_dim, config.max_position_embeddings)
    architecture = Architecture(
        name=name,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_model_len=rope.max_positions,
        dtype=config.dtype or torch.float32,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        rope=rope,
        features=read_features(config),
    )
    _check_sizes(source, architecture)
    return architecture


def _refuse_unsupported(source: ModelSource, fields: Mapping[str, Any]) -> None:
    model_type, classes = fields.get("model_type"), fields.get("architectures")
    family = _FAMILIES.get(str(model_type))
    if family is None or (classes and classes != [family[0]]):
        raise StartupError(
            f"{source.name} has the architecture {classes or '(unnamed)'} and model_type {model_type!r}, "
            f"which is not supported. Use one of {', '.join(name for name, _ in _FAMILIES.values())}."
        )
    if quantization := fields.get("quantization_config") or fields.get("quantization"):
        method = (
            quantization.get("quant_method", quantization) if isinstance(quantization, dict) else quantization
        )
        raise StartupError(
            f"{source.name} is quantised ({method}), which is not supported. "
            "Use the model's bfloat16, float16 or float32 checkpoint."
        )
    if fields.get("is_causal") is False:
        raise StartupError(f"{source.name} sets is_causal to false; only causal models are supported.")
    check_rope_type(fields["rope_parameters"])


def _check_sizes(source: ModelSource, architecture: Architecture) -> None:
    sizes = {
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.hidden_size,
        "intermediate_size": architecture.intermediate_size,
        "num_hidden_layers": architecture.num_layers,
        "num_attention_heads": architecture.num_heads,
        "num_key_value_heads": architecture.num_kv_heads,
        "head_dim": architecture.head_dim,
        "max_position_embeddings": architecture.max_model_len,
        "sliding_window": min(
            (size for size in architecture.features.windows if size is not None), default=1
        ),
    }
    faults = [f"{name} is {size}" for name, size in sizes.items() if size < 1]
    if not faults and architecture.num_heads % architecture.num_kv_heads:
        faults.append("num_attention_heads is not a multiple of num_key_value_heads")
    if architecture.head_dim % 2:
        faults.append("head_dim is odd")
    if faults:
        raise StartupError(
            f"In the config of {source.name}, {' and '.join(faults)}. Correct config.json or --hf-overrides."
        )
