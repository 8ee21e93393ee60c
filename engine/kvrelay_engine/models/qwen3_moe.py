"""Qwen3-MoE (arXiv 2505.09388): Qwen3 with a mixture of experts in place of the MLP."""

from dataclasses import replace

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.moe import FusedMoE, MoEConfig
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, read_routing
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.llama import (
    LlamaAttention,
    LlamaMLP,
    read_qwen3_attention,
    read_qwen_window,
)
from kvrelay_kernels.layers import Residual


class Qwen3MoeDecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "Qwen3MoeConfig") -> None:
        super().__init__(build, prefix)
        self.input_layernorm = hidden_norm(build, f"{prefix}.input_layernorm", config)
        self.self_attn = LlamaAttention(build, f"{prefix}.self_attn", index, config, config.attention)
        self.post_attention_layernorm = hidden_norm(build, f"{prefix}.post_attention_layernorm", config)
        self.mlp = (
            FusedMoE(build, f"{prefix}.mlp", config.moe)
            if index in config.moe_layers
            else LlamaMLP(build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size)
        )

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        self.self_attn(self.input_layernorm(residual), ctx, add_to=residual)
        self.mlp(self.post_attention_layernorm(residual), ctx, add_to=residual)


class Qwen3MoeConfig(ModelConfig):
    def __init__(self, hf: HfConfig) -> None:
        self.attention = replace(read_qwen3_attention(hf), window=read_qwen_window(hf))
        super().__init__(hf, rotary_dim=self.attention.head_dim)
        self.moe, self.moe_layers = read_qwen_moe(hf), read_qwen_moe_layers(hf, self.num_layers)
        self.intermediate_size = hf.integer("intermediate_size")


def read_qwen_moe(hf: HfConfig) -> MoEConfig:
    routing = replace(read_routing(hf, "num_experts"), normalise=hf.flag("norm_topk_prob"))
    return MoEConfig(routing, hf.integer("hidden_size"), hf.integer("moe_intermediate_size"))


def read_qwen_moe_layers(hf: HfConfig, num_layers: int) -> set[int]:
    dense_layers = hf.fields.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list):
        raise hf.invalid("mlp_only_layers", "a list of layer numbers")
    step = hf.optional_integer("decoder_sparse_step") or 1
    return {index for index in range(step - 1, num_layers, step) if index not in dense_layers}


_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "intermediate_size": 6144,
}

FAMILIES = {"qwen3_moe": Family("Qwen3MoeForCausalLM", _DEFAULTS, Qwen3MoeConfig, Qwen3MoeDecoderLayer)}
