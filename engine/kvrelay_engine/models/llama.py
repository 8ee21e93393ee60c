"""Llama (arXiv 2302.13971). Mistral, Qwen2 and Qwen3 are this model with other settings."""

from dataclasses import dataclass, replace

from kvrelay_engine.layers.attention import Attention
from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.linear import ColumnParallelLinear, RowParallelLinear, mlp_projections
from kvrelay_engine.layers.norm import Normed, RMSNorm
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, read_layer_types
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.weights import Projection, features
from kvrelay_kernels.layers import SWIGLU, Activation, Residual, Rotary


class LlamaDecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "LlamaConfig") -> None:
        super().__init__(build, prefix)
        attention = replace(config.attention, window=config.windows[index])
        self.input_layernorm = hidden_norm(build, f"{prefix}.input_layernorm", config)
        self.self_attn = LlamaAttention(build, f"{prefix}.self_attn", index, config, attention)
        self.post_attention_layernorm = hidden_norm(build, f"{prefix}.post_attention_layernorm", config)
        self.mlp = LlamaMLP(
            build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size, bias=config.mlp_bias
        )

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        self.self_attn(self.input_layernorm(residual), ctx, add_to=residual)
        self.mlp(self.post_attention_layernorm(residual), ctx, add_to=residual)


class LlamaAttention(Layer):
    """Grouped-query attention with rotary embeddings."""

    qkv_linear, num_inputs = ColumnParallelLinear, 1  # inputs of the hidden size, side by side

    def __init__(
        self, build: BuildContext, prefix: str, index: int, config: ModelConfig, attention: "AttentionConfig"
    ) -> None:
        super().__init__(build, prefix)
        size, head_dim = config.hidden_size, attention.head_dim
        num_heads, num_kv_heads = attention.num_heads, attention.num_kv_heads
        self.attn = Attention(
            build,
            prefix,
            index,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            scale=attention.scale,
            window=attention.window,
            sinks=f"{prefix}.sinks" if attention.sinks else None,
        )
        heads, kv_rows = self.attn.heads, features(self.attn.kv_heads, head_dim)
        query_dim = 2 * head_dim if attention.output_gate else head_dim
        input_size = self.num_inputs * size
        self.qkv_proj = self.qkv_linear(
            build,
            f"{prefix}.qkv_proj",
            Projection(
                f"{prefix}.q_proj", num_heads * query_dim, input_size, rows=features(heads, query_dim)
            ),
            Projection(f"{prefix}.k_proj", num_kv_heads * head_dim, input_size, rows=kv_rows),
            Projection(f"{prefix}.v_proj", num_kv_heads * head_dim, input_size, rows=kv_rows),
            bias=attention.qkv_bias,
        )
        norms = None
        if attention.qk_norm:
            self.q_norm = RMSNorm(build, f"{prefix}.q_norm", head_dim, config.norm_eps, config.norm_offset)
            self.k_norm = RMSNorm(build, f"{prefix}.k_norm", head_dim, config.norm_eps, config.norm_offset)
            norms = self.q_norm.norm, self.k_norm.norm
        table = build.rope_table(config.rope) if attention.rotates else None
        self.rotary_emb = Rotary(table, norms, gated=attention.output_gate)
        output = Projection(f"{prefix}.o_proj", size, num_heads * head_dim, columns=features(heads, head_dim))
        self.o_proj = RowParallelLinear(build, output, bias=attention.output_bias)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        qkv = self.qkv_proj(x)
        out = self.attn(qkv, self.rotary_emb, ctx)
        self.o_proj(out.flatten(1), add_to)


class LlamaMLP(Layer):
    """down(activation(gate(x), up(x))). It is called like a mixture of experts, which needs `ctx`."""

    def __init__(
        self,
        build: BuildContext,
        prefix: str,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        activation: Activation = SWIGLU,
    ) -> None:
        super().__init__(build, prefix)
        held = build.mesh.tensor.share(intermediate_size, "feed-forward features")
        *gate_up, down = mlp_projections(prefix, hidden_size, intermediate_size, held, activation)
        self.activation = activation
        self.gate_up_proj = ColumnParallelLinear(build, f"{prefix}.gate_up_proj", *gate_up, bias=bias)
        self.down_proj = RowParallelLinear(build, down, bias=bias)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        hidden = self.gate_up_proj.activated(x, self.activation, only_for=self.down_proj)
        self.down_proj(hidden, add_to)


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    rotates: bool = True  # false if it has no position embedding
    output_gate: bool = False  # q_proj gives each head a query and then a gate
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    window: int | None = None  # how many tokens a token sees
    sinks: bool = False  # each head has a learned score, which takes a share of its softmax


class LlamaConfig(ModelConfig):
    def __init__(
        self,
        hf: HfConfig,
        attention: AttentionConfig,
        windows: list[int | None] | None = None,
        mlp_bias: bool = False,
    ) -> None:
        super().__init__(hf, rotary_dim=attention.head_dim)
        self.attention = attention
        self.windows = windows or self.windows
        # Version 1 of the disk cache has all of these families' layers in one page.
        self.frees_windows = None not in self.windows
        self.intermediate_size = hf.integer("intermediate_size")
        self.mlp_bias = mlp_bias


def read_attention(hf: HfConfig, *, bias: bool) -> AttentionConfig:
    hidden_size, num_heads = hf.integer("hidden_size"), hf.integer("num_attention_heads")
    num_kv_heads = hf.optional_integer("num_key_value_heads") or num_heads
    if num_heads % num_kv_heads:
        raise hf.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})")
    hf = hf.with_defaults({"head_dim": hidden_size // num_heads})
    head_dim = hf.optional_integer("head_dim") or hidden_size // num_heads
    if head_dim % 2:
        raise hf.invalid("head_dim", "even")
    return AttentionConfig(num_heads, num_kv_heads, head_dim, qkv_bias=bias, output_bias=bias)


def read_qwen3_attention(hf: HfConfig) -> AttentionConfig:
    return replace(read_attention(hf, bias=hf.flag("attention_bias")), qk_norm=True)


def read_qwen_window(hf: HfConfig) -> int | None:
    return hf.optional_integer("sliding_window") if hf.flag("use_sliding_window") else None


def _llama(hf: HfConfig) -> LlamaConfig:
    return LlamaConfig(hf, read_attention(hf, bias=hf.flag("attention_bias")), mlp_bias=hf.flag("mlp_bias"))


def _mistral(hf: HfConfig) -> LlamaConfig:
    windows = read_windows(hf, hf.optional_integer("sliding_window"), first_windowed_layer=0)
    return LlamaConfig(hf, read_attention(hf, bias=False), windows)


def _qwen2(hf: HfConfig) -> LlamaConfig:
    return LlamaConfig(hf, replace(read_attention(hf, bias=False), qkv_bias=True), _qwen_windows(hf))


def _qwen3(hf: HfConfig) -> LlamaConfig:
    return LlamaConfig(hf, read_qwen3_attention(hf), _qwen_windows(hf))


def _qwen_windows(hf: HfConfig) -> list[int | None]:
    return read_windows(hf, read_qwen_window(hf), hf.integer("max_window_layers", least=0))


def read_windows(hf: HfConfig, window: int | None, first_windowed_layer: int) -> list[int | None]:
    layer_types = read_layer_types(hf, "full_attention", "sliding_attention")
    if layer_types is None:
        return [
            window if index >= first_windowed_layer else None
            for index in range(hf.integer("num_hidden_layers"))
        ]
    if window is None and "sliding_attention" in layer_types:
        raise hf.invalid("layer_types", "all full_attention unless sliding_window is set and in use")
    return [window if kind == "sliding_attention" else None for kind in layer_types]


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
    "llama": Family("LlamaForCausalLM", _LLAMA, _llama, LlamaDecoderLayer),
    "mistral": Family("MistralForCausalLM", _MISTRAL, _mistral, LlamaDecoderLayer),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _qwen2, LlamaDecoderLayer),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _qwen3, LlamaDecoderLayer),
}
