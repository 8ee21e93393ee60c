"""GLM-4.5 to 4.7 (arXiv 2508.06471): grouped attention with partial rope, and DeepSeek-V3's experts."""

from dataclasses import replace

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.moe import FusedMoE
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.deepseek import read_deepseek_moe, read_dense_layers, read_mtp_layers
from kvrelay_engine.models.llama import LlamaAttention, LlamaMLP, read_attention
from kvrelay_kernels.layers import Residual


class Glm4MoeDecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "Glm4MoeConfig") -> None:
        super().__init__(build, prefix)
        self.input_layernorm = hidden_norm(build, f"{prefix}.input_layernorm", config)
        self.self_attn = LlamaAttention(build, f"{prefix}.self_attn", index, config, config.attention)
        self.post_attention_layernorm = hidden_norm(build, f"{prefix}.post_attention_layernorm", config)
        self.mlp = (
            LlamaMLP(build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size)
            if index in config.dense_layers
            else FusedMoE(build, f"{prefix}.mlp", config.moe)
        )

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        self.self_attn(self.input_layernorm(residual), ctx, add_to=residual)
        self.mlp(self.post_attention_layernorm(residual), ctx, add_to=residual)


class Glm4MoeConfig(ModelConfig):
    overflows_float16 = True

    def __init__(self, hf: HfConfig) -> None:
        self.attention = replace(
            read_attention(hf, bias=False), qkv_bias=hf.flag("attention_bias"), qk_norm=hf.flag("use_qk_norm")
        )
        super().__init__(hf, rotary_dim=self.attention.head_dim, partial_rope=True)
        self.moe, self.dense_layers = read_deepseek_moe(hf), read_dense_layers(hf)
        self.intermediate_size = hf.integer("intermediate_size")
        self.mtp, self.unused_modules = read_mtp_layers(hf)


_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}

FAMILIES = {"glm4_moe": Family("Glm4MoeForCausalLM", _DEFAULTS, Glm4MoeConfig, Glm4MoeDecoderLayer)}
