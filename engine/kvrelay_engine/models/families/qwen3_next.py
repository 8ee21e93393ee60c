"""Qwen3-Next, and the language model of Qwen3.5 and 3.6: delta nets, with gated attention in between."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kvrelay_engine.layers.delta_net import DeltaNet
from kvrelay_engine.layers.delta_net_weights import read_delta_options
from kvrelay_engine.layers.experts import Experts
from kvrelay_engine.layers.experts_options import qwen_layer_has_experts, read_qwen_experts
from kvrelay_engine.layers.feed_forward import FeedForward
from kvrelay_engine.layers.self_attention import SelfAttention, read_heads
from kvrelay_engine.models.architecture import ModelConfig, MtpNames, read_common
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.families.family import Family
from kvrelay_engine.models.interface import Sublayer
from kvrelay_engine.models.parts import Parts

_MTP = MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def _hybrid(config: HfConfig, *, has_experts: bool, interleaved: bool = False) -> ModelConfig:
    # transformers reads neither, but published configs have both.
    if config.fields.get("output_gate_type", "swish") not in ("swish", "silu"):
        raise config.invalid("output_gate_type", "swish")
    if config.fields.get("attn_output_gate") is False:
        raise config.invalid("attn_output_gate", "true")
    bias = config.flag("attention_bias")
    attention = replace(read_heads(config), qkv_bias=bias, output_bias=bias, qk_norm=True, output_gate=True)
    delta_net, linear_layers = read_delta_options(config, interleaved=interleaved), _linear_layers(config)
    experts = read_qwen_experts(config, shared=True) if has_experts else None

    def build_layer(parts: Parts, shape: ModelConfig, layer: int, name: str) -> Sequence[Sublayer]:
        return (
            DeltaNet(parts, shape, layer, name, delta_net)
            if layer in linear_layers
            else SelfAttention(parts, shape, layer, name, attention),
            Experts(parts, shape, name, experts)
            if experts and qwen_layer_has_experts(config, layer)
            else FeedForward(parts, shape, name, config.integer("intermediate_size")),
        )

    # Multimodal rope gives text the same position on each of its axes, which is plain rope.
    common = read_common(config, build_layer, rotary_dim=attention.head_dim, partial_rope=True)
    return replace(common, norm_offset=1.0, unused=("mtp", "model.visual"), mtp=_MTP)


def _linear_layers(config: HfConfig) -> set[int]:
    num_layers, kinds = config.integer("num_hidden_layers"), config.fields.get("layer_types")
    if kinds is None:
        interval = config.integer("full_attention_interval")
        kinds = ["linear_attention" if (i + 1) % interval else "full_attention" for i in range(num_layers)]
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise config.invalid("layer_types", f"a list of {num_layers} names, one for each layer")
    if any(kind not in ("full_attention", "linear_attention") for kind in kinds):
        raise config.invalid("layer_types", "made of full_attention and linear_attention")
    return {layer for layer, kind in enumerate(kinds) if kind == "linear_attention"}


_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "norm_topk_prob": True,
}
_DENSE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 4}
_dense, _sparse = partial(_hybrid, has_experts=False), partial(_hybrid, has_experts=True)

FAMILIES = {
    "qwen3_next": Family("Qwen3NextForCausalLM", _DEFAULTS, partial(_sparse, interleaved=True)),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", _DENSE_DEFAULTS, _dense),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _DENSE_DEFAULTS, _dense),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", _DEFAULTS, _sparse),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", _DEFAULTS, _sparse),
}
