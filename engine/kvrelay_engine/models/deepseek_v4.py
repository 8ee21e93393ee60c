"""DeepSeek-V4, Flash and Pro: compressed attention and a mixture of experts, joined by hyper-connections.

Every layer attends to a short window. Most also attend to the context before it in compressed form: either
to the best few of its groups of 4 tokens (compressed sparse attention), or to all of its groups of 128
(heavily compressed attention). Modules have the names that the published checkpoints give them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.compressed_attention import (
    CompressedAttention,
    CompressedIndexer,
    CompressedIndexerConfig,
    Compressor,
    CompressorConfig,
)
from kvrelay_engine.layers.hyper_connection import HyperConnection, HyperHead
from kvrelay_engine.layers.linear import DenseWeight, MergedIfAlikeLinear, RowParallelLinear, unmerged_linear
from kvrelay_engine.layers.moe import FusedMoE, MoEConfig
from kvrelay_engine.layers.norm import Normed, RMSNorm
from kvrelay_engine.layers.rotary import read_rope
from kvrelay_engine.models.causal_lm import CausalLM, DraftModel, Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, MtpNames, read_layer_types, read_routing
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.mtp import find_mtp_layer
from kvrelay_engine.weights import Projection, features
from kvrelay_kernels import compressed, layers
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.hyper import HyperConfig
from kvrelay_kernels.layers import Activation, Residual

_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"


class DeepseekV4DecoderLayer(Layer):
    def __init__(self, build: BuildContext, prefix: str, index: int, config: "DeepseekV4Config") -> None:
        super().__init__(build, prefix)
        self.hc_attn = HyperConnection(build, f"{prefix}.hc_attn", config.hyper_connections)
        self.attn_norm = hidden_norm(build, f"{prefix}.attn_norm", config)
        self.attn = DeepseekV4Attention(build, f"{prefix}.attn", index, config)
        self.hc_ffn = HyperConnection(build, f"{prefix}.hc_ffn", config.hyper_connections)
        self.ffn_norm = hidden_norm(build, f"{prefix}.ffn_norm", config)
        hashed_ids = config.vocab_size if index in config.hashed_layers else 0
        self.ffn = FusedMoE(build, f"{prefix}.ffn", replace(config.moe, hashed_ids=hashed_ids))

    def forward(self, streams: Residual, ctx: ForwardContext) -> None:
        with self.hc_attn(streams) as branch:
            self.attn(self.attn_norm(branch.inputs), ctx, add_to=branch.outputs)
        with self.hc_ffn(streams) as branch:
            self.ffn(self.ffn_norm(branch.inputs), ctx, add_to=branch.outputs)


class DeepseekV4Attention(Layer):
    """Low-rank queries, one entry that is every head's key and value, and a low-rank output by groups."""

    def __init__(self, build: BuildContext, prefix: str, index: int, config: "DeepseekV4Config") -> None:
        super().__init__(build, prefix)
        size, head_dim, rank = config.hidden_size, config.head_dim, config.query_rank
        groups = build.mesh.tensor.share(config.num_groups, "groups of attention heads")
        group_heads = config.num_heads // config.num_groups
        heads, is_mtp = features(groups, group_heads), index == config.num_layers
        kind = _SLIDING if is_mtp else config.layer_types[index]

        first = Projection(f"{prefix}.wq_a", rank, size), Projection(f"{prefix}.wkv", head_dim, size)
        self.wq_a_kv = MergedIfAlikeLinear(build, f"{prefix}.wq_a_kv", dict.fromkeys(first, False))
        self.q_norm = RMSNorm(build, f"{prefix}.q_norm", rank, config.norm_eps)
        self.wq_b = unmerged_linear(
            build, Projection(f"{prefix}.wq_b", config.num_heads * head_dim, rank, features(heads, head_dim))
        )
        self.kv_norm = RMSNorm(build, f"{prefix}.kv_norm", head_dim, config.norm_eps)
        self.compressor = self.indexer = None
        if kind != _SLIDING:
            self.compressor = Compressor(build, f"{prefix}.compressor", index, config.compressors[kind])
        if kind == _SPARSE:
            self.indexer = CompressedIndexer(build, f"{prefix}.indexer", index, config.indexer)
        self.attn = CompressedAttention(
            build,
            prefix,
            index,
            num_heads=config.num_heads,
            heads=heads,
            window=config.window,
            entry_norm=self.kv_norm.norm,
            rope=config.window_rope if kind == _SLIDING else config.rope,
            pages_window=is_mtp,
        )
        inner_size, inner = config.num_groups * config.output_rank, features(groups, config.output_rank)
        self.wo_a = DenseWeight(
            build, Projection(f"{prefix}.wo_a", inner_size, group_heads * head_dim, inner)
        )
        self.wo_b = RowParallelLinear(build, Projection(f"{prefix}.wo_b", size, inner_size, columns=inner))
        self._by_group = self.wo_a.matrix.unflatten(0, (len(groups), -1))
        self._kernels = compressed.select(build.mode)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        query, entries = self.wq_a_kv(x)
        query = self.q_norm(Residual(query.contiguous()))
        further = None if self.compressor is None else self.compressor(x, ctx)
        selected = None if self.indexer is None else self.indexer(x, query, ctx)
        out = self.attn(self.wq_b(query), entries, ctx, further, selected)
        out = self._kernels.project_groups(out.view(len(out), len(self._by_group), -1), self._by_group)
        self.wo_b(out.flatten(1), add_to)


class DeepseekV4Predictor(DraftModel):
    """Predicts the token after the next one: layer(e_proj(enorm(embed(next token))) + h_proj(hnorm(streams)))

    It takes each stream as the last layer left it, and collapses its own with weights of its own.
    """

    def __init__(self, build: BuildContext, target: CausalLM) -> None:
        config = target.config
        assert isinstance(config, DeepseekV4Config)
        names = find_mtp_layer(config, build.loader.checkpoint.tensors if build.loader else None)
        super().__init__(build, names.layer)
        self.observed_layers = [config.num_layers - 1]
        if target.lm_head is None:  # an earlier pipeline stage
            return
        size, self._num_streams = config.hidden_size, config.hyper_connections.num_streams
        self.embed_tokens, self.lm_head = target.embedding_for_drafts(build), target.lm_head
        self.enorm = hidden_norm(build, names.embedding_norm, config)
        self.e_proj = unmerged_linear(build, Projection(f"{names.layer}.e_proj", size, size))
        self.hnorm = hidden_norm(build, names.hidden_norm, config)
        self.h_proj = unmerged_linear(build, Projection(names.projection, size, size))
        self.layer = DeepseekV4DecoderLayer(build, names.layer, config.num_layers, config)
        self.hc_head = HyperHead(build, f"{names.layer}.hc_head", config.hyper_connections)
        self.norm = hidden_norm(build, names.final_norm, config)
        self._kernels = layers.select(build.mode)

    def forward(
        self, batch: ForwardBatch, caches: Sequence[Tensor], hidden: Tensor, *, chained: bool
    ) -> Tensor:
        embedded = self.e_proj(self.enorm(self.embed_tokens(batch.token_ids)))
        projected = self.h_proj(self.hnorm(Residual(hidden.view(-1, embedded.shape[1]))))
        streams = Residual((projected.unflatten(0, (len(embedded), -1)) + embedded[:, None]).flatten(1))
        self.layer(streams, ForwardContext(batch, caches))
        return streams.hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.norm(Residual(self.hc_head(hidden.contiguous()))))

    def variant_token_counts(self) -> list[int]:
        """To `h_proj`, each stream is a token."""
        if not hasattr(self, "h_proj"):
            return []
        counts = self._kernels.variant_token_counts([self.h_proj.weights])
        return [-(-count // self._num_streams) for count in counts]


class DeepseekV4Config(ModelConfig):
    hyper_connections: HyperConfig
    overflows_float16 = True
    unused_modules = ("mtp",)
    mtp = MtpNames("mtp.0", "mtp.0.enorm", "mtp.0.hnorm", "mtp.0.h_proj", "mtp.0.norm")

    def __init__(self, hf: HfConfig) -> None:
        self.head_dim, self.num_heads = hf.integer("head_dim"), hf.integer("num_attention_heads")
        rope_size = _read_rope_size(hf)
        for_windows, for_others = _by_rope(hf)
        super().__init__(for_others, rotary_dim=rope_size)
        self.window_rope = read_rope(for_windows.rope_parameters(), rope_size, self.max_model_len)
        for field, supported in _FIXED.items():
            if hf.fields.get(field, supported) != supported:
                raise hf.invalid(field, repr(supported))
        self.window, self.query_rank = hf.integer("sliding_window"), hf.integer("q_lora_rank")
        self.num_groups, self.output_rank = hf.integer("o_groups"), hf.integer("o_lora_rank")
        if self.num_heads % self.num_groups:
            raise hf.invalid("o_groups", f"a divisor of num_attention_heads ({self.num_heads})")
        self.layer_types, ratios = _read_layer_types(hf), _read_ratios(hf)
        self.compressors = {
            kind: CompressorConfig(
                name, self.hidden_size, self.head_dim, ratios[kind], kind == _SPARSE, self.norm_eps, self.rope
            )
            for kind, name in ((_SPARSE, "csa"), (_HEAVY, "hca"))
        }
        key_size = hf.integer("index_head_dim", least=rope_size)
        if key_size % 4:
            raise hf.invalid("index_head_dim", "a multiple of 4")
        self.indexer = CompressedIndexerConfig(
            keys=replace(self.compressors[_SPARSE], name="index", head_dim=key_size),
            query_rank=self.query_rank,
            num_heads=hf.integer("index_n_heads"),
            top_k=hf.integer("index_topk"),
        )
        self.hyper_connections = HyperConfig(
            num_streams=hf.integer("hc_mult"),
            hidden_size=self.hidden_size,
            norm_eps=self.norm_eps,
            eps=hf.number("hc_eps"),
            sinkhorn_iterations=hf.integer("hc_sinkhorn_iters"),
        )
        self.moe, self.hashed_layers = _read_moe(hf), _read_hashed_layers(hf)


def _read_rope_size(hf: HfConfig) -> int:
    head_dim, field = hf.integer("head_dim"), "partial_rotary_factor"
    if hf.fields.get(field) is not None:
        size = int(head_dim * hf.number(field))
    else:
        size = hf.optional_integer(field := "qk_rope_head_dim") or head_dim // 8
    if head_dim % 2:
        raise hf.invalid("head_dim", "even")
    if size % 2 or not 0 < size <= head_dim:
        raise hf.invalid(field, f"such that an even number of a head's {head_dim} features turn")
    return size


def _by_rope(hf: HfConfig) -> tuple[HfConfig, HfConfig]:
    """The config with the rope of the layers that have only a window, and with that of the others."""
    given = hf.fields["rope_parameters"]
    main, compress = given.get("main"), given.get("compress")
    if not (isinstance(main, dict) and isinstance(compress, dict)):
        # As published: only the compressed layers' rope is scaled, and that does not sharpen attention.
        main = {"rope_theta": given["rope_theta"]} if "rope_theta" in given else {}
        compress = {"attention_factor": 1.0, **given, "rope_theta": hf.number("compress_rope_theta")}

    def with_rope(parameters: dict[str, Any]) -> HfConfig:
        return replace(hf, fields={**hf.fields, "rope_parameters": parameters | {"partial_rotary_factor": 1}})

    return with_rope(main), with_rope(compress)


def _read_layer_types(hf: HfConfig) -> list[str]:
    if layer_types := read_layer_types(hf, _SLIDING, _SPARSE, _HEAVY):
        return layer_types
    num_layers, ratios = hf.integer("num_hidden_layers"), hf.fields.get("compress_ratios")
    if ratios is None:
        return [_SPARSE if layer > 2 and layer % 2 else _HEAVY for layer in range(num_layers)]
    kinds = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}
    # The list goes on to the multi-token prediction layer, which has only a window.
    if not isinstance(ratios, list) or sum(ratio in (*kinds,) for ratio in ratios[:num_layers]) < num_layers:
        raise hf.invalid("compress_ratios", f"a list of 0, 4 or 128 for each of {num_layers} layers")
    return [kinds[ratio] for ratio in ratios[:num_layers]]


def _read_ratios(hf: HfConfig) -> dict[str, int]:
    rates = hf.section("compress_rates")
    ratios = {
        kind: hf.optional_integer(older) or rates.integer(kind, least=2)
        for kind, older in ((_SPARSE, "compress_rate_csa"), (_HEAVY, "compress_rate_hca"))
    }
    if 16 % ratios[_SPARSE]:  # the indexer needs pages of whole groups
        raise hf.invalid("compress_rates", f"such that the rate of {_SPARSE} divides 16")
    return ratios


def _read_hashed_layers(hf: HfConfig) -> list[int]:
    """Those in which a token's id decides its experts."""
    num_layers, kinds = hf.integer("num_hidden_layers"), hf.fields.get("mlp_layer_types")
    if kinds is None:
        return list(range(min(hf.integer("num_hash_layers", least=0), num_layers)))
    if not isinstance(kinds, list) or kinds.count("hash_moe") + kinds.count("moe") != num_layers:
        raise hf.invalid("mlp_layer_types", f"a list of hash_moe or moe for each of {num_layers} layers")
    return [layer for layer, kind in enumerate(kinds) if kind == "hash_moe"]


def _read_moe(hf: HfConfig) -> MoEConfig:
    if (scoring := hf.fields["scoring_func"]) not in ("sqrtsoftplus", "sigmoid"):
        raise hf.invalid("scoring_func", "sqrtsoftplus or sigmoid")
    if not hf.number("swiglu_limit"):
        raise hf.invalid("swiglu_limit", "above 0")
    routing, size = read_routing(hf, "n_routed_experts"), hf.integer("moe_intermediate_size")
    return MoEConfig(
        replace(routing, scoring=scoring, scale=hf.number("routed_scaling_factor")),
        hf.integer("hidden_size"),
        size,
        shared_size=size,
        shared_name="shared_experts",
        activation=Activation("silu", limit=hf.number("swiglu_limit")),
        projection_names=("w1", "w3", "w2"),
    )


# No published model has another value, and transformers would ignore most.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "attention_bias": False,
    "mlp_bias": False,
}
_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1_048_576,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_rates": {_SPARSE: 4, _HEAVY: 128},
    "compress_rope_theta": 160_000.0,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_hash_layers": 3,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}

FAMILIES = {
    "deepseek_v4": Family(
        "DeepseekV4ForCausalLM",
        _DEFAULTS,
        DeepseekV4Config,
        DeepseekV4DecoderLayer,
        predictor=DeepseekV4Predictor,
    )
}
