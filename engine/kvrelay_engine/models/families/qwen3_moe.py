"""Qwen3 with a mixture of experts in place of the feed-forward network."""

from collections.abc import Sequence
from dataclasses import replace

from kvrelay_engine.layers.experts import Experts
from kvrelay_engine.layers.experts_options import qwen_layer_has_experts, read_qwen_experts
from kvrelay_engine.layers.feed_forward import FeedForward
from kvrelay_engine.layers.self_attention import SelfAttention, read_heads
from kvrelay_engine.models.architecture import ModelConfig, read_common
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.families.family import Family
from kvrelay_engine.models.interface import Sublayer
from kvrelay_engine.models.parts import Parts


def _read(config: HfConfig) -> ModelConfig:
    bias = config.flag("attention_bias")
    window = config.optional_integer("sliding_window") if config.flag("use_sliding_window") else None
    attention = replace(read_heads(config), window=window, qkv_bias=bias, output_bias=bias, qk_norm=True)
    experts, dense_size = read_qwen_experts(config), config.integer("intermediate_size")

    def build_layer(parts: Parts, shape: ModelConfig, layer: int, name: str) -> Sequence[Sublayer]:
        return (
            SelfAttention(parts, shape, layer, name, attention),
            Experts(parts, shape, name, experts)
            if qwen_layer_has_experts(config, layer)
            else FeedForward(parts, shape, name, dense_size),
        )

    return read_common(config, build_layer, rotary_dim=attention.head_dim)


_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "intermediate_size": 6144,
}

FAMILIES = {"qwen3_moe": Family("Qwen3MoeForCausalLM", _DEFAULTS, _read)}
