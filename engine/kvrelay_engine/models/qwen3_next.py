"""Qwen3-Next, and the language model of Qwen3.5 and 3.6: gated delta nets and gated attention."""

from dataclasses import replace
from functools import partial

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from kvrelay_engine.layers.moe import FusedMoE, MoEConfig
from kvrelay_engine.layers.norm import Normed
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, MtpNames, read_layer_types
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.llama import (
    LlamaAttention,
    LlamaMLP,
    read_qwen3_attention,
)
from kvrelay_engine.models.qwen3_moe import read_qwen_moe, read_qwen_moe_layers
from kvrelay_kernels.layers import Residual


class Qwen3NextDecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "Qwen3NextConfig") -> None:
        super().__init__(build, prefix)
        self.is_linear = index in config.linear_layers
        self.input_layernorm = hidden_norm(build, f"{prefix}.input_layernorm", config)
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(build, f"{prefix}.linear_attn", index, config.delta_net)
        else:
            self.self_attn = Qwen3NextAttention(build, f"{prefix}.self_attn", index, config, config.attention)
        self.post_attention_layernorm = hidden_norm(build, f"{prefix}.post_attention_layernorm", config)
        self.mlp = (
            FusedMoE(build, f"{prefix}.mlp", config.moe)
            if config.moe and index in config.moe_layers
            else LlamaMLP(build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size)
        )

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        attention = self.linear_attn if self.is_linear else self.self_attn
        attention(self.input_layernorm(residual), ctx, add_to=residual)
        self.mlp(self.post_attention_layernorm(residual), ctx, add_to=residual)


class Qwen3NextAttention(LlamaAttention):
    """Attention in which each head's output is scaled by the sigmoid of a gate that follows its query."""

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        qkv = self.qkv_proj(x)
        out = self.attn(qkv, self.rotary_emb, ctx)
        _, num_heads, head_dim = out.shape
        self.attn.kernels.gate(out, qkv.unflatten(1, (-1, head_dim))[:, 1 : 2 * num_heads : 2])
        self.o_proj(out.flatten(1), add_to)


class Qwen3NextConfig(ModelConfig):
    norm_offset = 1.0
    unused_modules = ("mtp", "model.visual")
    mtp = MtpNames(
        "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    )

    def __init__(self, hf: HfConfig, *, has_experts: bool, interleaved: bool = False) -> None:
        # transformers reads neither, but published configs have both.
        if hf.fields.get("output_gate_type", "swish") not in ("swish", "silu"):
            raise hf.invalid("output_gate_type", "swish")
        if hf.fields.get("attn_output_gate") is False:
            raise hf.invalid("attn_output_gate", "true")
        self.attention = replace(read_qwen3_attention(hf), output_gate=True)
        # Multimodal rope gives text the same position on each of its axes, which is plain rope.
        super().__init__(hf, rotary_dim=self.attention.head_dim, partial_rope=True)
        self.delta_net, self.linear_layers = _read_delta_net(hf, interleaved), _read_linear_layers(hf)
        self.moe: MoEConfig | None = None
        self.moe_layers: set[int] = set()
        if has_experts:
            shared_size = hf.integer("shared_expert_intermediate_size", least=0)
            self.moe = replace(read_qwen_moe(hf), shared_size=shared_size, shared_gate=True)
            self.moe_layers = read_qwen_moe_layers(hf, self.num_layers + 1)  # the MTP layer too
        has_dense_layers = not self.moe_layers.issuperset(range(self.num_layers + 1))
        self.intermediate_size = hf.integer("intermediate_size") if has_dense_layers else 0


def _read_delta_net(hf: HfConfig, interleaved: bool) -> DeltaNetConfig:
    num_key_heads = hf.integer("linear_num_key_heads")
    group, spare = divmod(hf.integer("linear_num_value_heads"), num_key_heads)
    if spare:
        raise hf.invalid("linear_num_value_heads", f"a multiple of linear_num_key_heads ({num_key_heads})")
    return DeltaNetConfig(
        hidden_size=hf.integer("hidden_size"),
        num_key_heads=num_key_heads,
        group=group,
        key_dim=hf.integer("linear_key_head_dim"),
        value_dim=hf.integer("linear_value_head_dim"),
        width=hf.integer("linear_conv_kernel_dim", least=2),
        norm_eps=hf.number("rms_norm_eps"),
        interleaved=interleaved,
    )


def _read_linear_layers(hf: HfConfig) -> set[int]:
    if layer_types := read_layer_types(hf, "full_attention", "linear_attention"):
        return {index for index, kind in enumerate(layer_types) if kind == "linear_attention"}
    interval = hf.integer("full_attention_interval")
    return {index for index in range(hf.integer("num_hidden_layers")) if (index + 1) % interval}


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
_dense, _sparse = partial(Qwen3NextConfig, has_experts=False), partial(Qwen3NextConfig, has_experts=True)

FAMILIES = {
    model_type: Family(architecture, defaults, read_config, Qwen3NextDecoderLayer)
    for model_type, architecture, defaults, read_config in [
        ("qwen3_next", "Qwen3NextForCausalLM", _DEFAULTS, partial(_sparse, interleaved=True)),
        ("qwen3_5", "Qwen3_5ForConditionalGeneration", _DENSE_DEFAULTS, _dense),
        ("qwen3_5_text", "Qwen3_5ForCausalLM", _DENSE_DEFAULTS, _dense),
        ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", _DEFAULTS, _sparse),
        ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _DEFAULTS, _sparse),
    ]
}
