"""DeepSeek-V3 and R1: latent attention and a mixture of experts. V3.2 and GLM-5 add an indexer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kvrelay_engine.layers.experts import Experts
from kvrelay_engine.layers.experts_options import read_deepseek_experts
from kvrelay_engine.layers.feed_forward import FeedForward
from kvrelay_engine.layers.indexer import IndexerOptions
from kvrelay_engine.layers.latent_attention import LatentAttention, LatentOptions
from kvrelay_engine.models.architecture import ModelConfig, MtpNames, read_common
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.families.family import Family
from kvrelay_engine.models.interface import Sublayer
from kvrelay_engine.models.parts import Parts


def _read(config: HfConfig, *, sparse: bool) -> ModelConfig:
    attention = _read_attention(config, _read_indexer(config) if sparse else None)
    experts, dense_size = read_deepseek_experts(config), config.integer("intermediate_size")
    dense_layers = _dense_layers(config)

    def build_layer(parts: Parts, shape: ModelConfig, layer: int, name: str) -> Sequence[Sublayer]:
        return (
            LatentAttention(parts, shape, layer, name, attention),
            FeedForward(parts, shape, name, dense_size)
            if layer in dense_layers
            else Experts(parts, shape, name, experts),
        )

    shape = read_common(config, build_layer, rotary_dim=attention.rope_size)
    # The layers that predict further tokens are numbered on from the model's own.
    num_extra = max(config.integer("num_nextn_predict_layers", least=0), 1)
    extra = tuple(f"{shape.trunk}.layers.{shape.num_layers + index}" for index in range(num_extra))
    modules = (f"{extra[0]}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return replace(shape, unused=extra, mtp=MtpNames(extra[0], *modules))


def _read_attention(config: HfConfig, indexer: IndexerOptions | None) -> LatentOptions:
    key_size, rope_size = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
    if rope_size % 2:
        raise config.invalid("qk_rope_head_dim", "even")
    return LatentOptions(
        num_heads=config.integer("num_attention_heads"),
        query_rank=config.integer("q_lora_rank") if indexer else config.optional_integer("q_lora_rank"),
        latent_size=config.integer("kv_lora_rank"),
        key_size=key_size,
        rope_size=rope_size,
        value_size=config.integer("v_head_dim"),
        scale=_sharpening(config) ** 2 / math.sqrt(key_size + rope_size),
        interleaved_rope=config.flag("rope_interleave"),
        bias=config.flag("attention_bias"),
        indexer=indexer,
    )


def _sharpening(config: HfConfig) -> float:
    """YaRN's, for whole queries and keys. The rope table has the share that only their rotated parts get."""
    parameters = config.rope_parameters()
    if parameters["rope_type"] == "default" or not parameters.get("mscale_all_dim"):
        return 1.0
    rope = HfConfig(config.model_name, parameters)
    return 1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))


def _read_indexer(config: HfConfig) -> IndexerOptions:
    for field, supported in (("indexer_types", "full"), ("index_topk_pattern", "F")):
        if any(kind not in (supported, "full") for kind in config.fields.get(field) or ()):
            raise config.invalid(field, f"all {supported!r}: layers that share an indexer are not supported")
    if config.optional_integer("index_topk_freq") not in (None, 1):
        raise config.invalid("index_topk_freq", "1: layers that share an indexer are not supported")
    return IndexerOptions(
        num_heads=config.integer("index_n_heads"),
        head_dim=config.integer("index_head_dim", least=config.integer("qk_rope_head_dim")),
        top_k=config.integer("index_topk"),
        interleaved_rope=config.flag("indexer_rope_interleave"),
    )


def _dense_layers(config: HfConfig) -> Sequence[int]:
    num_layers, kinds = config.integer("num_hidden_layers"), config.fields.get("mlp_layer_types")
    if config.optional_integer("moe_layer_freq") not in (None, 1):
        raise config.invalid("moe_layer_freq", "1")
    if kinds is None:
        return range(min(config.integer("first_k_dense_replace", least=0), num_layers))
    if not isinstance(kinds, list) or kinds.count("dense") + kinds.count("sparse") != num_layers:
        raise config.invalid("mlp_layer_types", f"a list of dense or sparse for each of {num_layers} layers")
    return [layer for layer, kind in enumerate(kinds) if kind == "dense"]


_V3 = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_V32 = _V3 | {"max_position_embeddings": 163_840}
_GLM = _V3 | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202_752,
    "q_lora_rank": 2048,
    "indexer_rope_interleave": True,
    "n_group": 1,
    "topk_group": 1,
}

FAMILIES = {
    "deepseek_v3": Family("DeepseekV3ForCausalLM", _V3, partial(_read, sparse=False)),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", _V32, partial(_read, sparse=True)),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", _GLM, partial(_read, sparse=True)),
}
