"""Published checkpoints without their weights: their configs, abridged, and sparse files of their tensors."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from testing import deepseek_v4

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "input_activations": None, "weights": _INT4}},
    "kv_cache_scheme": None,
}
_KIMI_INT4 = _W4A16 | {
    "config_groups": {
        "group_0": {"targets": ["Linear"], "input_activations": None, "weights": _INT4 | {"group_size": 32}}
    }
}
_MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
_MODELOPT_NVFP4 = _MODELOPT_FP8 | {"quant_algo": "NVFP4", "group_size": 16}
_QWEN_EXCLUDED = ("-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*", "-:.*visual.*")
_QWEN_GPTQ = _GPTQ | {"dynamic": {rule: {} for rule in ("lm_head", *_QWEN_EXCLUDED)}}

# fmt: off
_LATENT = {
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 3, "moe_layer_freq": 1,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
    "topk_method": "noaux_tc", "ep_size": 1, "num_nextn_predict_layers": 1, "tie_word_embeddings": False,
}
_V3 = _LATENT | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "torch_dtype": "bfloat16",
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}, "eos_token_id": 1,
    "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "vocab_size": 129280,
    "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
    "v_head_dim": 128, "n_group": 8, "topk_group": 4, "rms_norm_eps": 1e-6, "rope_theta": 10000,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
}
_V32 = {name: value for name, value in _V3.items() if name != "auto_map"} | {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32",
    "index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048,
}
_V4_FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "torch_dtype": "bfloat16",
    "num_hidden_layers": 43, "hidden_size": 4096, "vocab_size": 129280, "num_attention_heads": 64,
    "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "o_groups": 8,
    "o_lora_rank": 1024, "sliding_window": 128, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_head_dim": 128, "index_n_heads": 64, "index_topk": 512, "hc_mult": 4, "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048, "num_hash_layers": 3, "norm_topk_prob": True, "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0, "expert_dtype": "fp4",
    "num_nextn_predict_layers": 1, "tie_word_embeddings": False, "max_position_embeddings": 1048576,
    "rope_theta": 10000, "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
}
_V4_PRO = _V4_FLASH | {
    "num_hidden_layers": 61, "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536,
    "o_groups": 16, "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0], "index_topk": 1024,
    "n_routed_experts": 384, "moe_intermediate_size": 3072, "routed_scaling_factor": 2.5,
}
_GLM = _LATENT | {
    "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "dtype": "bfloat16",
    "num_hidden_layers": 78, "hidden_size": 6144, "intermediate_size": 12288, "vocab_size": 154880,
    "num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 64, "q_lora_rank": 2048,
    "qk_head_dim": 256, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1,
    "index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048, "indexer_rope_interleave": True,
    "rms_norm_eps": 1e-5, "rope_interleave": True, "max_position_embeddings": 202752,
    "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
}
_GLM_SHARED = _GLM | {
    "head_dim": 192, "index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None,
    "index_share_for_mtp_iteration": True, "moe_router_dtype": "float32", "max_position_embeddings": 1048576,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
}
_GLM_AIR = {
    "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "torch_dtype": "bfloat16",
    "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944, "vocab_size": 151552,
    "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True,
    "use_qk_norm": False, "partial_rotary_factor": 0.5, "rope_scaling": None, "rope_theta": 1000000,
    "first_k_dense_replace": 1, "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1, "norm_topk_prob": True,
    "routed_scaling_factor": 1.0, "num_nextn_predict_layers": 1, "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
}
_KIMI = _V3 | {
    "model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64,
    "first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 2.827, "num_nextn_predict_layers": 0, "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0, "rope_scaling": _V3["rope_scaling"] | {"factor": 64.0},
    "max_position_embeddings": 262144,
}
_KIMI_WRAPPER = {
    "architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "dtype": "bfloat16",
    "tie_word_embeddings": False, "text_config": _KIMI,
}
_MINIMAX = {
    "architectures": ["MiniMaxM2ForCausalLM"], "model_type": "minimax_m2", "dtype": "bfloat16",
    "num_hidden_layers": 62, "hidden_size": 3072, "intermediate_size": 1536, "vocab_size": 200064,
    "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64,
    "rope_theta": 5000000, "max_position_embeddings": 196608, "use_qk_norm": True,
    "qk_norm_type": "per_layer", "num_local_experts": 256, "num_experts_per_tok": 8,
    "scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0, "use_mtp": True,
    "num_mtp_modules": 3, "mtp_transformer_layers": 1, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
}
_QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "torch_dtype": "float16",
    "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
    "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True, "decoder_sparse_step": 1,
    "mlp_only_layers": [], "rope_scaling": None, "rope_theta": 1e6, "max_position_embeddings": 40960,
    "sliding_window": None, "use_sliding_window": False, "tie_word_embeddings": False,
}
_HYBRID = {
    "full_attention_interval": 4, "head_dim": 256, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_num_key_heads": 16, "linear_value_head_dim": 128, "max_position_embeddings": 262144,
    "mlp_only_layers": [], "rms_norm_eps": 1e-6,
}
_NEXT = _HYBRID | {
    "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "torch_dtype": "bfloat16",
    "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 5120, "vocab_size": 151936,
    "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32, "num_experts": 512,
    "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True, "decoder_sparse_step": 1, "partial_rotary_factor": 0.25, "rope_scaling": None,
    "rope_theta": 10000000, "tie_word_embeddings": False,
}
_TEXT = _HYBRID | {
    "dtype": "bfloat16", "vocab_size": 248320, "attn_output_gate": True, "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "eos_token_id": 248044,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25,
        "mrope_interleaved": True, "mrope_section": [11, 11, 10],
    },
}
_27B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5",
    "tie_word_embeddings": False,
    "text_config": _TEXT | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120,
        "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
        "intermediate_size": 17408, "output_gate_type": "swish",
    },
}
_122B = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe",
    "tie_word_embeddings": False,
    "text_config": _TEXT | {
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 48, "hidden_size": 3072,
        "num_attention_heads": 32, "num_key_value_heads": 2, "linear_num_value_heads": 64, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
    },
}
_NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "torch_dtype": "bfloat16",
    "vocab_size": 131072, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128,
    "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": True,
    "mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5, "n_group": 1,
    "topk_group": 1, "norm_topk_prob": True, "n_shared_experts": 1, "max_position_embeddings": 262144,
    "rope_theta": 10000, "partial_rotary_factor": 1.0, "sliding_window": None, "tie_word_embeddings": False,
}
_NEMOTRON_NANO = _NEMOTRON | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52, "hidden_size": 2688, "mamba_num_heads": 64, "n_routed_experts": 128,
    "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
_NEMOTRON_SUPER = _NEMOTRON | {
    "hybrid_override_pattern":
        "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME",
    "num_hidden_layers": 88, "hidden_size": 4096, "mamba_num_heads": 128, "n_routed_experts": 512,
    "num_experts_per_tok": 22, "moe_intermediate_size": 2688, "moe_latent_size": 1024,
    "moe_shared_expert_intermediate_size": 5376, "routed_scaling_factor": 5.0, "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
}
# fmt: on

_NEVER_QUANTISED = r"embed_tokens|head$|gate$|eh_proj|mtp\.fc|weights_proj|in_proj_(a|b|ba)$|visual"
_NEMOTRON_PLAIN = r"embeddings|[qkvo]_proj|^mtp"
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}
_ITEM_BYTES |= dict.fromkeys(("F8_E4M3", "F8_E8M0", "I8", "U8"), 1)


@dataclass(frozen=True)
class Published:
    config: dict
    quantisation: dict | None = None
    plain: str = "^$"  # further modules that are left unquantised
    has_mtp: bool = True


PUBLISHED = {
    "DeepSeek-V3": Published(_V3, _FP8),
    "DeepSeek-R1-w4a16": Published(_V3, _W4A16, r"self_attn|shared_experts|mlp\.\w+_proj", has_mtp=False),
    "DeepSeek-V3.2": Published(_V32, _FP8 | {"scale_fmt": "ue8m0"}),
    "DeepSeek-V4-Flash": Published(_V4_FLASH, _FP8 | {"scale_fmt": "ue8m0"}),
    "DeepSeek-V4-Pro": Published(_V4_PRO, _FP8 | {"scale_fmt": "ue8m0"}),
    "GLM-5-FP8": Published(_GLM, _FP8),
    "GLM-5.2-FP8": Published(_GLM_SHARED, _FP8),
    "GLM-4.5-Air": Published(_GLM_AIR),
    "Kimi-K2": Published(_KIMI, _FP8, has_mtp=False),
    "Kimi-K2.5": Published(
        _KIMI_WRAPPER, _KIMI_INT4, r"self_attn|shared_experts|mlp\.\w+_proj|tower", has_mtp=False
    ),
    "Nemotron-3-Nano": Published(_NEMOTRON_NANO, has_mtp=False),
    "Nemotron-3-Nano-FP8": Published(_NEMOTRON_NANO, _MODELOPT_FP8, _NEMOTRON_PLAIN, has_mtp=False),
    "Nemotron-3-Nano-NVFP4": Published(_NEMOTRON_NANO, _MODELOPT_NVFP4, _NEMOTRON_PLAIN, has_mtp=False),
    "Nemotron-3-Super": Published(_NEMOTRON_SUPER),
    "Nemotron-3-Super-FP8": Published(_NEMOTRON_SUPER, _MODELOPT_FP8, _NEMOTRON_PLAIN),
    "MiniMax-M2": Published(_MINIMAX, _FP8 | {"fmt": "float8_e4m3fn"}, has_mtp=False),
    "Qwen3-30B-A3B-FP8": Published(_QWEN3_MOE | {"torch_dtype": "bfloat16"}, _FP8, has_mtp=False),
    "Qwen3-30B-A3B-GPTQ-Int4": Published(_QWEN3_MOE, _GPTQ | {"checkpoint_format": "gptq"}, has_mtp=False),
    "Qwen3-30B-A3B-AWQ": Published(_QWEN3_MOE, _AWQ, has_mtp=False),
    "Qwen3-Next-80B": Published(_NEXT),
    "Qwen3-Next-80B-FP8": Published(_NEXT, _FP8),
    "Qwen3.5-27B-GPTQ-Int4": Published(_27B, _QWEN_GPTQ, "attn|mtp"),
    "Qwen3.6-27B-FP8": Published(_27B, _FP8),
    "Qwen3.5-122B-GPTQ-Int4": Published(_122B, _QWEN_GPTQ, "attn|shared_expert|mtp"),
}


def write_hollow(folder: Path, name: str, num_layers: int | None = None) -> Path:
    """The names and shapes are those of transformers' model for the config. The file is one large hole."""
    model = PUBLISHED[name]
    config = json.loads(json.dumps(model.config))
    text = config.get("text_config", config)
    text["num_hidden_layers"] = num_layers or text["num_hidden_layers"]
    if pattern := text.get("hybrid_override_pattern"):  # from its first attention layer on
        text["hybrid_override_pattern"] = (
            pattern[pattern.index("*") :][:num_layers] if num_layers else pattern
        )
    header, end = {}, 0
    for stored, (dtype, shape) in _stored_tensors(model, text, nested=text is not config).items():
        start, end = end, end + math.prod(shape) * _ITEM_BYTES[dtype]
        header[stored] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    quantisation = {"quantization_config": model.quantisation} if model.quantisation else {}
    (folder / "config.json").write_text(json.dumps(config | quantisation))
    return folder


def _stored_tensors(model, text, *, nested):
    if text["model_type"] == "deepseek_v4":  # whose names are not transformers'
        return deepseek_v4.published_tensors(text)
    return {
        stored: form
        for tensor, shape in _shapes(text, model.has_mtp, nested=nested).items()
        for stored, form in _as_stored(model, tensor, shape).items()
    }


def _shapes(text, has_mtp, *, nested):
    if is_kimi := text["model_type"] == "kimi_k2":  # which transformers knows only within K2.5
        text = text | {"model_type": "deepseek_v3"}
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(text))))
    shapes = {}
    for name, tensor in tensors.state_dict().items():
        module, _, kind = name.rpartition(".")
        if not module.endswith(".experts"):
            shapes[name] = tuple(tensor.shape)
            continue
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        count, rows, columns = tensor.shape
        shapes |= {
            f"{module}.{i}.{part}.weight": (rows // len(parts), columns)
            for i in range(count)
            for part in parts
        }
    if has_mtp:
        shapes |= _mtp_shapes(text, shapes)
    if text["model_type"] == "nemotron_h":
        shapes = {re.sub(r"^model\.", "backbone.", name): shape for name, shape in shapes.items()}
    if text["model_type"] == "minimax_m2":
        for ours, theirs in (
            ("mlp", "block_sparse_moe"),
            ("gate_proj", "w1"),
            ("down_proj", "w2"),
            ("up_proj", "w3"),
        ):
            shapes = {name.replace(ours, theirs): shape for name, shape in shapes.items()}
    if nested and is_kimi:
        shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}
        shapes["vision_tower.encoder.blocks.0.wo.weight"] = (1152, 1152)
    elif nested:
        shapes = {re.sub(r"^model\.", "model.language_model.", name): shape for name, shape in shapes.items()}
        shapes["model.visual.patch_embed.proj.weight"] = (1152, 3, 2, 16, 16)
    return shapes


def _mtp_shapes(text, shapes):
    size, count = text["hidden_size"], text["num_hidden_layers"]
    if text["model_type"] == "nemotron_h":
        added = {"mtp.layers.0.eh_proj.weight": (size, 2 * size)}
        added |= {
            f"mtp.layers.{name}.weight": (size,) for name in ("0.enorm", "0.hnorm", "1.final_layernorm")
        }
        for index, kind in enumerate(text["mtp_hybrid_override_pattern"]):
            like = f"model.layers.{text['hybrid_override_pattern'].index(kind)}."
            own = (name for name in shapes if name.startswith(like))
            added |= {name.replace(like, f"mtp.layers.{index}."): shapes[name] for name in own}
        return added
    if text["model_type"].startswith("qwen"):
        layer, projection = "mtp.layers.0.", "mtp.fc"
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
    else:
        layer = f"model.layers.{count}."
        projection, *norms = (layer + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
    last = f"model.layers.{count - 1}."
    added = {name.replace(last, layer): shape for name, shape in shapes.items() if name.startswith(last)}
    # It has an indexer even if the last layer has none.
    first = "model.layers.0."
    added |= {
        name.replace(first, layer): shapes[name]
        for name in shapes
        if name.startswith(f"{first}self_attn.indexer")
    }
    if text["model_type"].startswith(("deepseek", "glm4")):
        added |= {
            f"{layer}{name}.weight": shapes["lm_head.weight"] for name in ("embed_tokens", "shared_head.head")
        }
    return added | {f"{projection}.weight": (size, 2 * size)} | {f"{norm}.weight": (size,) for norm in norms}


def _as_stored(model, name, shape):
    module = name.removesuffix(".weight")
    if not model.quantisation or len(shape) != 2 or re.search(f"{_NEVER_QUANTISED}|{model.plain}", module):
        return {name: ("F32" if name.endswith(("correction_bias", "A_log")) else "BF16", shape)}
    rows, columns = shape
    groups = -(-columns // (32 if model.quantisation is _KIMI_INT4 else 128))
    zeros_and_scales = {"qzeros": ("I32", (groups, rows // 8)), "scales": ("F16", (groups, rows))}
    by_tensor = {"input_scale": ("F32", ()), "weight_scale": ("F32", ())}
    nvfp4 = {
        "weight": ("U8", (rows, columns // 2)),
        "weight_scale": ("F8_E4M3", (rows, columns // 16)),
        "weight_scale_2": ("F32", ()),
    }
    kinds = {
        "modelopt": by_tensor
        | (nvfp4 if model.quantisation is _MODELOPT_NVFP4 else {"weight": ("F8_E4M3", shape)}),
        "fp8": {"weight": ("F8_E4M3", shape), "weight_scale_inv": ("F32", (-(-rows // 128), groups))},
        # Without g_idx, which would have to hold values.
        "gptq": {"qweight": ("I32", (columns // 8, rows))} | zeros_and_scales,
        "awq": {"qweight": ("I32", (columns, rows // 8))} | zeros_and_scales,
        "compressed-tensors": {
            "weight_packed": ("I32", (rows, columns // 8)),
            "weight_scale": ("BF16", (rows, groups)),
            "weight_shape": ("I64", (2,)),
        },
    }[model.quantisation["quant_method"]]
    return {f"{module}.{kind}": stored for kind, stored in kinds.items()}
