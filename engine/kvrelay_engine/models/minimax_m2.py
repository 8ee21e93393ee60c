"""MiniMax-M2 and its successors: grouped attention with partial rope, and experts in every layer.

Their configs describe MTP layers, which MiniMax did not publish. Any that a checkpoint has are not read.
"""

from dataclasses import replace

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.moe import FusedMoE, MoEConfig
from kvrelay_engine.layers.norm import Normed
from kvrelay_engine.layers.qk_norm import AllHeadsNorm
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, read_routing
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.llama import LlamaAttention, read_attention
from kvrelay_kernels.layers import Residual


class MiniMaxM2DecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "MiniMaxM2Config") -> None:
        super().__init__(build, prefix)
        self.input_layernorm = hidden_norm(build, f"{prefix}.input_layernorm", config)
        self.self_attn = MiniMaxM2Attention(build, f"{prefix}.self_attn", index, config)
        self.post_attention_layernorm = hidden_norm(build, f"{prefix}.post_attention_layernorm", config)
        self.block_sparse_moe = FusedMoE(build, f"{prefix}.block_sparse_moe", config.moe)

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        self.self_attn(self.input_layernorm(residual), ctx, add_to=residual)
        self.block_sparse_moe(self.post_attention_layernorm(residual), ctx, add_to=residual)


class MiniMaxM2Attention(LlamaAttention):
    """Queries, and keys, are normed before they are split into heads."""

    def __init__(self, build: BuildContext, prefix: str, index: int, config: "MiniMaxM2Config") -> None:
        super().__init__(build, prefix, index, config, config.attention)
        query, key, _ = self.qkv_proj.projections
        self.qk_norm = AllHeadsNorm(build, prefix, query, key, config.norm_eps)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        qkv = self.qk_norm(self.qkv_proj(x))
        out = self.attn(qkv, self.rotary_emb, ctx)
        self.o_proj(out.flatten(1), add_to)


class MiniMaxM2Config(ModelConfig):
    overflows_float16 = True

    def __init__(self, hf: HfConfig) -> None:
        for field, supported in _FIXED.items():
            if hf.fields.get(field, supported) != supported:
                raise hf.invalid(field, repr(supported))
        if any(kind != 1 for kind in hf.fields.get("attn_type_list") or ()):
            raise hf.invalid("attn_type_list", "all 1, which is full attention")
        self.attention = read_attention(hf, bias=False)
        head_dim = self.attention.head_dim
        share = (hf.optional_integer("rotary_dim") or head_dim) / head_dim
        rope = {"rope_theta": 5e6, "partial_rotary_factor": share, **hf.fields["rope_parameters"]}
        hf = replace(hf, fields={**hf.fields, "rope_parameters": rope})
        super().__init__(hf, rotary_dim=head_dim, partial_rope=True)
        routing = replace(read_routing(hf, "num_local_experts"), scoring="sigmoid", normalise=True)
        self.moe = MoEConfig(
            routing, self.hidden_size, hf.integer("intermediate_size"), projection_names=("w1", "w3", "w2")
        )
        further = range(self.num_layers, self.num_layers + hf.integer("num_mtp_modules", least=0))
        self.unused_modules = tuple(f"model.layers.{index}" for index in further)


# transformers reads none of these, but the publisher's code does.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    "sliding_window": None,
}
_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 196_608,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_mtp_modules": 0,
}

FAMILIES = {"minimax_m2": Family("MiniMaxM2ForCausalLM", _DEFAULTS, MiniMaxM2Config, MiniMaxM2DecoderLayer)}
