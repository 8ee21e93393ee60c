"""A tiny random checkpoint of any of transformers' decoders, made by shrinking its default config."""

import copy
import json
from itertools import cycle, islice

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from testing.checkpoints import BOS_ID, EOS_ID, SLIDING_WINDOW, TOKENIZER_SIZE, build_tokenizer

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
NUM_LAYERS = 4
_MAX_PARAMETERS = 60_000_000

# Each replaces the default of those fields that a config has.
_SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size": TOKENIZER_SIZE,
    "hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim embed_dim out_hidden_size": 64,
    "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size": 96,
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size": 96,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": NUM_LAYERS,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads kv_n_heads num_global_key_value_heads": 2,
    "head_dim kv_channels qk_nope_head_dim hidden_size_per_layer_input": 16,
    "max_position_embeddings n_positions max_seq_len max_target_positions": 512,
    "sliding_window attention_chunk_size local_attention": SLIDING_WINDOW,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts n_group num_kv_shared_layers": 2,
    "topk_group first_k_dense_replace encoder_layers depth num_dense_layers n_shared_experts": 1,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank global_head_dim": 32,
    "qk_rope_head_dim rotary_dim zero_expert_num laurel_rank": 8,
    "v_head_dim": 12,
    "attn_logit_softcapping final_logit_softcapping": 3.0,
    "clip_qkv": 2.0,
}
_SIZE_OF = {name: size for names, size in _SIZES.items() for name in names.split()}
_FILLED_IF_UNSET = (
    "num_key_value_heads", "head_dim", "num_experts", "n_routed_experts", "num_local_experts", "n_group",
    "num_experts_per_tok", "topk_group", "moe_intermediate_size", "clip_qkv", "n_shared_experts",
)  # fmt: skip
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}, "head_dim": 16}
_MROPE_ERNIE = {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}, "head_dim": 16}
_IMAGE_CODEC = {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 64, "num_embeddings": 64}
_LLAMA_4_SCALING = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 32, "factor": 16.0}
_LLAMA_4_SCALING |= {"rope_type": "yarn", "partial_rotary_factor": 8 / 24}
# What a config, or one within it, needs besides.
_FIELDS = {
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "paddleocr_vl_text", "hunyuan_vl_text"), _MROPE),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"), _MROPE),
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
    "chameleon": {"vocabulary_map": {"<image>": 2}},
    "emu3": {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 3}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None}
    | {"initializer_range": 1.0},  # its scales are divided by this
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "hrm_text": {"num_layers_per_stack": 1},
    "mistral4": {"head_dim": 24, "rope_parameters": _ROPE | _LLAMA_4_SCALING},
    **dict.fromkeys(("apertus1p5_vision_tokenizer", "emu3_vqgan", "janus_vqgan"), _IMAGE_CODEC),
    **{f"molmo{n}_adapter": {"vision_feature_layer": [1, 2], "text_hidden_size": 64} for n in (2, 3)},
    "wavtokenizer_encoder": {"codebook_dim": 64, "codebook_size": 64},
    "apertus1p5": {"image_token_offset": 384, "audio_token_offset": 448},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deepseek_ocr2_sam_vision_model": {"mlp_dim": 96},
    "diffusion_gemma_text": {"top_k_experts": 2},
    "ernie4_5_vl_moe_text": _MROPE_ERNIE | {"moe_intermediate_size": [32, 32]},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "4/8",
        "spatial_target_layers": [1],
    },
    "muse_spark_text": {"moe_hidden_size": 64},
    "muse_spark_audio": {"hidden_sizes": [64] * 4},
    "step3p5": {"sliding_window": SLIDING_WINDOW, "share_expert_dim": 32},
    "xmod": {"default_language": "en_XX"},
}


def longrope(switch_len, head_dim=16):
    """Phi-3's fields for a rope whose frequencies change once a sequence is longer than `switch_len`."""
    short, long = ([1 + step * pair for pair in range(head_dim // 2)] for step in (0.1, 2.0))
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": long}
    return {"rope_parameters": rope, "original_max_position_embeddings": switch_len}


def tiny_config(model_type, **fields):
    default = CONFIG_MAPPING[model_type]()
    return type(default)(**copy.deepcopy(_shrunk(default) | fields))


def _shrunk(config):
    fields, num_layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for name in ("transformers_version", "per_layer_config", "qk_head_dim"):
        fields.pop(name, None)
    for name, value in fields.items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = _shrunk(inner)
        elif isinstance(value, list) and len(value) == num_layers and "feature" not in name:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            fields[name] = [_SIZE_OF.get(name, kind) for kind in islice(cycle(kinds), NUM_LAYERS)]
        elif name in _SIZE_OF and ((type(value) in (int, float) and value) or name in _FILLED_IF_UNSET):
            fields[name] = _SIZE_OF[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            fields[name] = {"bos_token_id": BOS_ID, "eos_token_id": EOS_ID}.get(name, 2)
        elif name == "is_decoder":
            fields[name] = True
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in fields else {})
    for rope in (own := fields.get("rope_parameters") or {}, *own.values()):
        if isinstance(rope, dict) and "original_max_position_embeddings" in rope:
            rope["original_max_position_embeddings"] = 32
            rope["factor"] = 16.0
        if isinstance(rope, dict) and "mrope_section" in rope:
            rope["mrope_section"] = [2, 3, 3]
    return fields | _FIELDS.get(config.model_type, {})


def model_class(model_type):
    """As it is published: with its other modalities, if it has any."""
    return getattr(transformers, MULTIMODAL.get(model_type) or CAUSAL[model_type])


def write_decoder(folder, model_type, *, dtype="float32", tokenizer=False, **fields):
    config, kind = tiny_config(model_type, **fields), model_class(model_type)
    if type(config.get_text_config()) is kind.config_class:
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := kind._from_config(copy.deepcopy(config)).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        # At the default of 0.02 a wrong context hardly moves the logits.
        model, spread = kind._from_config(config), 1.2 / config.get_text_config().hidden_size ** 0.5
        # Whatever starts constant would hide a weight that is never loaded or used.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.numel() and (tensor == tensor.flatten()[0]).all():
                tensor.add_(0.2 * torch.randn_like(tensor))
            elif tensor.is_floating_point() and tensor.dim() > 1:
                tensor.normal_(0, spread)
    transformers.utils.logging.disable_progress_bar()
    model.generation_config = transformers.GenerationConfig(bos_token_id=BOS_ID, eos_token_id=EOS_ID)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    if tokenizer:
        build_tokenizer().save_pretrained(folder)
    return folder


def write_default_config(folder, model_type):
    """Of the size that was published, and without weights."""
    fields = json.loads(CONFIG_MAPPING[model_type]().to_json_string(use_diff=False))
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@torch.inference_mode()
def eager_logits(folder, model_type, prompts):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, loaded = model_class(model_type).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **eager
    )
    assert not loaded["missing_keys"], "transformers cannot read what it wrote"
    return [model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0].float() for prompt in prompts]
