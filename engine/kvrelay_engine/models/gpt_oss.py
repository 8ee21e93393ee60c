"""gpt-oss (arXiv 2508.10925): attention with sinks and alternating windows, and experts with biases."""

from dataclasses import replace
from typing import Any

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.interleaved_experts import InterleavedExperts
from kvrelay_engine.layers.moe import FusedMoE, MoEConfig
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, read_routing
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.llama import LlamaAttention, read_attention, read_windows
from kvrelay_kernels.layers import Activation, Residual


class GptOssDecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "GptOssConfig") -> None:
        super().__init__(build, prefix)
        attention = replace(config.attention, window=config.windows[index])
        self.input_layernorm = hidden_norm(build, f"{prefix}.input_layernorm", config)
        self.self_attn = LlamaAttention(build, f"{prefix}.self_attn", index, config, attention)
        self.post_attention_layernorm = hidden_norm(build, f"{prefix}.post_attention_layernorm", config)
        self.mlp = FusedMoE(build, f"{prefix}.mlp", config.moe, InterleavedExperts)

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        self.self_attn(self.input_layernorm(residual), ctx, add_to=residual)
        self.mlp(self.post_attention_layernorm(residual), ctx, add_to=residual)


class GptOssConfig(ModelConfig):
    overflows_float16 = True

    def __init__(self, hf: HfConfig) -> None:
        hf = _with_default_layers_and_rope(hf)
        self.attention = replace(read_attention(hf, bias=hf.flag("attention_bias")), sinks=True)
        super().__init__(hf, rotary_dim=self.attention.head_dim)
        self.windows = read_windows(hf, hf.optional_integer("sliding_window"), first_windowed_layer=0)
        self.activation = Activation(
            "silu", hf.number("swiglu_limit"), hf.number("swiglu_alpha"), up_offset=1.0
        )
        # A softmax over the chosen logits is the same as one over all of them, normalised over the chosen.
        routing, size = read_routing(hf, "num_local_experts"), hf.integer("intermediate_size")
        self.moe = MoEConfig(routing, self.hidden_size, size, activation=self.activation, logit_bias=True)


def _with_default_layers_and_rope(hf: HfConfig) -> HfConfig:
    rope: dict[str, Any] = hf.fields["rope_parameters"]
    scheme = {} if rope.keys() - {"rope_theta"} else _YARN
    fields = {**hf.fields, "rope_parameters": {"rope_theta": 150_000.0, **scheme, **rope}}
    if fields.get("layer_types") is None:
        kinds = "sliding_attention", "full_attention"
        fields["layer_types"] = [kinds[index % 2] for index in range(hf.integer("num_hidden_layers"))]
    return replace(hf, fields=fields)


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "attention_bias": True,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}

FAMILIES = {"gpt_oss": Family("GptOssForCausalLM", _DEFAULTS, GptOssConfig, GptOssDecoderLayer)}
