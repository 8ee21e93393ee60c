"""The Llama decoder. Mistral, Qwen2 and Qwen3 are this model with other options."""

from collections.abc import Sequence
from dataclasses import replace

from kvrelay_engine.layers.feed_forward import FeedForward
from kvrelay_engine.layers.self_attention import AttentionOptions, SelfAttention, read_heads
from kvrelay_engine.models.architecture import ModelConfig, read_common
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.families.family import Family
from kvrelay_engine.models.interface import Sublayer
from kvrelay_engine.models.parts import Parts


def _decoder(
    config: HfConfig, attention: AttentionOptions, windows: Sequence[int | None] = (), mlp_bias: bool = False
) -> ModelConfig:
    inner_size = config.integer("intermediate_size")

    def build_layer(parts: Parts, shape: ModelConfig, layer: int, name: str) -> Sequence[Sublayer]:
        options = replace(attention, window=windows[layer] if windows else None)
        return (
            SelfAttention(parts, shape, layer, name, options),
            FeedForward(parts, shape, name, inner_size, bias=mlp_bias),
        )

    return read_common(config, build_layer, rotary_dim=attention.head_dim)


def _llama(config: HfConfig) -> ModelConfig:
    bias = config.flag("attention_bias")
    attention = replace(read_heads(config), qkv_bias=bias, output_bias=bias)
    return _decoder(config, attention, mlp_bias=config.flag("mlp_bias"))


def _mistral(config: HfConfig) -> ModelConfig:
    windows = _windows(config, config.optional_integer("sliding_window"), first_windowed_layer=0)
    return _decoder(config, read_heads(config), windows)


def _qwen2(config: HfConfig) -> ModelConfig:
    return _decoder(config, replace(read_heads(config), qkv_bias=True), _qwen_windows(config))


def _qwen3(config: HfConfig) -> ModelConfig:
    bias = config.flag("attention_bias")
    attention = replace(read_heads(config), qkv_bias=bias, output_bias=bias, qk_norm=True)
    return _decoder(config, attention, _qwen_windows(config))


def _qwen_windows(config: HfConfig) -> tuple[int | None, ...]:
    window = config.optional_integer("sliding_window") if config.flag("use_sliding_window") else None
    return _windows(config, window, config.integer("max_window_layers", least=0))


def _windows(config: HfConfig, window: int | None, first_windowed_layer: int) -> tuple[int | None, ...]:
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

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA, _llama),
    "mistral": Family("MistralForCausalLM", _MISTRAL, _mistral),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _qwen3),
}
