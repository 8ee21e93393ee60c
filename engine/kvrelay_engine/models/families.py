"""The supported model types, and where they differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay_engine.models.config_file import Config


@dataclass(frozen=True, slots=True)
class Features:
    windows: tuple[int | None, ...]  # for each layer, how many tokens it sees; None for all
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


@dataclass(frozen=True, slots=True)
class Family:
    name: str  # the class that a checkpoint must have been saved from
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    read_features: Callable[[Config], Features]


def _llama(config: Config) -> Features:
    bias = config.flag("attention_bias")
    return Features(
        windows=(None,) * config.integer("num_hidden_layers"),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.flag("mlp_bias"),
    )


def _mistral(config: Config) -> Features:
    return Features(_windows(config, config.optional_integer("sliding_window"), first_windowed_layer=0))


def _qwen2(config: Config) -> Features:
    return Features(_qwen_windows(config), qkv_bias=True)


def _qwen3(config: Config) -> Features:
    bias = config.flag("attention_bias")
    return Features(_qwen_windows(config), qkv_bias=bias, output_bias=bias, qk_norm=True)


def _qwen_windows(config: Config) -> tuple[int | None, ...]:
    window = config.optional_integer("sliding_window") if config.flag("use_sliding_window") else None
    return _windows(config, window, config.integer("max_window_layers", least=0))


def _windows(config: Config, window: int | None, first_windowed_layer: int) -> tuple[int | None, ...]:
    num_layers, layer_types = config.integer("num_hidden_layers"), config.fields.get("layer_types")
    if layer_types is None:
        return tuple(window if layer >= first_windowed_layer else None for layer in range(num_layers))
    if not isinstance(layer_types, list) or len(layer_types) != num_layers:
        raise config.invalid("layer_types", f"a list of {num_layers} names, one for each layer")
    if any(kind not in ("full_attention", "sliding_attention") for kind in layer_types):
        raise config.invalid("layer_types", "made of full_attention and sliding_attention")
    if window is None and "sliding_attention" in layer_types:
        raise config.invalid("layer_types", "all full_attention unless sliding_window is set and in use")
    return tuple(window if kind == "sliding_attention" else None for kind in layer_types)


_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6}
_LLAMA = _COMMON | {"max_position_embeddings": 2048}
_MISTRAL = _COMMON | {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = _COMMON | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = {  # by model_type
    "llama": Family("LlamaForCausalLM", _LLAMA, _llama),
    "mistral": Family("MistralForCausalLM", _MISTRAL, _mistral),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _qwen3),
}
