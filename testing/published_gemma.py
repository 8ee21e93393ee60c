"""The configs of the published Gemma models, without their towers for images and sound."""

LOCAL, GLOBAL = "sliding_attention", "full_attention"


def _wrapped(architecture, model_type, **text):
    outer = {"architectures": [f"{architecture}ForConditionalGeneration"], "model_type": model_type}
    return outer | {"torch_dtype": "bfloat16", "text_config": {"model_type": f"{model_type}_text", **text}}


def _gemma3(**text):
    rope_scaling = {"factor": 8.0, "rope_type": "linear"}
    return _wrapped("Gemma3", "gemma3", rope_scaling=rope_scaling, sliding_window=1024, **text)


# fmt: off
_GEMMA4 = {
    "head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0, "vocab_size": 262144,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True,
    "rope_parameters": {
        GLOBAL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        LOCAL: {"rope_theta": 1e4, "rope_type": "default"},
    },
}
_SMALL = _GEMMA4 | {
    "num_attention_heads": 8, "num_global_key_value_heads": None, "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144, "sliding_window": 512, "num_experts": None, "top_k_experts": None,
}
_LARGE = _GEMMA4 | {
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0,
    "sliding_window": 1024, "use_bidirectional_attention": "vision", "max_position_embeddings": 262144,
}

GEMMAS = {
    "gemma-2-9b": {
        "architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", "hidden_size": 3584,
        "intermediate_size": 14336, "num_hidden_layers": 42, "num_attention_heads": 16,
        "num_key_value_heads": 8, "hidden_act": "gelu_pytorch_tanh", "rope_theta": 10000.0,
    },
    "gemma-3-1b": {
        "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "hidden_size": 1152,
        "intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4,
        "max_position_embeddings": 32768, "rope_local_base_freq": 10000, "rope_scaling": None,
        "rope_theta": 1000000, "sliding_window": 512, "sliding_window_pattern": 6, "vocab_size": 262144,
        "num_key_value_heads": 1, "attn_logit_softcapping": None, "final_logit_softcapping": None,
    },
    "gemma-3-4b": _gemma3(hidden_size=2560, intermediate_size=10240, num_hidden_layers=34),
    "gemma-3-12b": _gemma3(
        hidden_size=3840, intermediate_size=15360, num_hidden_layers=48, num_attention_heads=16,
        num_key_value_heads=8,
    ),
    "gemma-3-27b": _gemma3(
        hidden_size=5376, intermediate_size=21504, num_hidden_layers=62, num_attention_heads=32,
        num_key_value_heads=16, head_dim=128, query_pre_attn_scalar=168,
    ),
    "gemma-4-E2B": _wrapped(
        "Gemma4", "gemma4", **_SMALL, hidden_size=1536, intermediate_size=6144, num_hidden_layers=35,
        layer_types=([LOCAL] * 4 + [GLOBAL]) * 7, num_key_value_heads=1, num_kv_shared_layers=20,
        use_double_wide_mlp=True,
    ),
    "gemma-4-12B": _wrapped(
        "Gemma4Unified", "gemma4_unified", **_LARGE, hidden_size=3840, intermediate_size=15360,
        num_hidden_layers=48, num_attention_heads=16, num_key_value_heads=8, num_global_key_value_heads=1,
    ),
    "gemma-4-26B-A4B": _wrapped(
        "Gemma4", "gemma4", **_LARGE, hidden_size=2816, intermediate_size=2112, num_hidden_layers=30,
        num_attention_heads=16, num_key_value_heads=8, num_global_key_value_heads=2, enable_moe_block=True,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "gemma-4-31B": _wrapped(
        "Gemma4", "gemma4", **_LARGE, hidden_size=5376, intermediate_size=21504, num_hidden_layers=60,
        num_attention_heads=32, num_key_value_heads=16, num_global_key_value_heads=4,
    ),
}
# fmt: on
