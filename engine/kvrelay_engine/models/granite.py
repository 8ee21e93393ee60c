"""GraniteMoE: Llama with a mixture of experts, and a multiplier at four places."""

from dataclasses import replace

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.moe import FusedMoE, MoEConfig
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, read_routing
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.llama import (
    LlamaAttention,
    read_attention,
)
from kvrelay_kernels.layers import Residual

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


class GraniteMoeDecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "GraniteMoeConfig") -> None:
        super().__init__(build, prefix)
        self.input_layernorm = hidden_norm(build, f"{prefix}.input_layernorm", config)
        self.self_attn = LlamaAttention(build, f"{prefix}.self_attn", index, config, config.attention)
        self.post_attention_layernorm = hidden_norm(build, f"{prefix}.post_attention_layernorm", config)
        self.block_sparse_moe = FusedMoE(build, f"{prefix}.block_sparse_moe", config.moe)

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        self.self_attn(self.input_layernorm(residual), ctx, add_to=residual)
        self.block_sparse_moe(self.post_attention_layernorm(residual), ctx, add_to=residual)


class GraniteMoeConfig(ModelConfig):
    overflows_float16 = True  # the residual is kept several times larger than in the checkpoint's own code

    def __init__(self, hf: HfConfig) -> None:
        for name in _MULTIPLIERS:
            if hf.number(name) == 0:
                raise hf.invalid(name, "above 0")
        embedding_scale, score_scale, residual_scale, logit_divisor = map(hf.number, _MULTIPLIERS)
        self.attention = replace(read_attention(hf, bias=hf.flag("attention_bias")), scale=score_scale)
        super().__init__(hf, rotary_dim=self.attention.head_dim)
        routing = read_routing(hf, "num_local_experts")
        self.moe = MoEConfig(routing, self.hidden_size, hf.integer("intermediate_size"))
        # In place of multiplying all that is added to it, the residual is kept divided by that multiplier.
        # Only norms read it, and with their epsilon scaled to match they give the same result.
        self.embedding_scale = embedding_scale / residual_scale
        self.norm_eps /= residual_scale**2
        self.logit_scale = 1 / logit_divisor


_DEFAULTS = dict.fromkeys(_MULTIPLIERS, 1.0) | {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

FAMILIES = {
    "granitemoe": Family("GraniteMoeForCausalLM", _DEFAULTS, GraniteMoeConfig, GraniteMoeDecoderLayer)
}
