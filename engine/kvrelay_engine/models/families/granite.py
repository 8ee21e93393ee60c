"""GraniteMoE: Llama with a mixture of experts, and a multiplier at four places."""

from collections.abc import Sequence
from dataclasses import replace

from kvrelay_engine.layers.experts import Experts
from kvrelay_engine.layers.experts_options import ExpertOptions, read_routing
from kvrelay_engine.layers.self_attention import SelfAttention, read_heads
from kvrelay_engine.models.architecture import ModelConfig, read_common
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.families.family import Family
from kvrelay_engine.models.interface import Sublayer
from kvrelay_engine.models.parts import Parts

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def _read(config: HfConfig) -> ModelConfig:
    for name in _MULTIPLIERS:
        if config.number(name) == 0:
            raise config.invalid(name, "above 0")
    embedding_scale, score_scale, residual_scale, logit_divisor = map(config.number, _MULTIPLIERS)
    bias = config.flag("attention_bias")
    attention = replace(read_heads(config), qkv_bias=bias, output_bias=bias, scale=score_scale)
    routing = read_routing(config, "num_local_experts")
    experts = ExpertOptions(routing, config.integer("intermediate_size"), module="block_sparse_moe")

    def build_layer(parts: Parts, shape: ModelConfig, layer: int, name: str) -> Sequence[Sublayer]:
        return SelfAttention(parts, shape, layer, name, attention), Experts(parts, shape, name, experts)

    shape = read_common(config, build_layer, rotary_dim=attention.head_dim)
    # In place of multiplying all that is added to it, the residual is kept divided by that multiplier.
    # Only norms read it, and with their epsilon scaled to match they give the same result.
    return replace(
        shape,
        embedding_scale=embedding_scale / residual_scale,
        norm_eps=shape.norm_eps / residual_scale**2,
        logit_scale=1 / logit_divisor,
    )


_DEFAULTS = dict.fromkeys(_MULTIPLIERS, 1.0) | {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

FAMILIES = {"granitemoe": Family("GraniteMoeForCausalLM", _DEFAULTS, _read)}
