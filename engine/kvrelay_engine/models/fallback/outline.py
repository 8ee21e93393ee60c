"""Builds transformers' model of a checkpoint on the meta device, without any of the checkpoint's code."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_core.model_files import flatten_text_config
from kvrelay_engine.models.config_file import HfConfig

# As an attention implementation, it calls the module's `attend`. No masks are built for it.
PAGED = "kvrelay"
NO_INTERFACE = "it has no attention that goes through transformers' AttentionInterface"

# These choose code, or say how the weights are stored.
_NOT_THE_MODEL = frozenset({
    "auto_map", "attn_implementation", "_attn_implementation", "experts_implementation",
    "_experts_implementation", "configuration_files", "fusion_config", "quantization", "quantization_config",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "_name_or_path",
    "dtype", "torch_dtype", "transformers_version",
})  # fmt: skip
_ROPE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta")
_OUTER_FIELDS = ("architectures", "model_type", "tie_word_embeddings")


class Unsupported(Exception):
    """Why transformers' modules cannot serve a model. It reads as a clause about the model."""


@contextmanager
def refusing_errors(doing: str) -> Iterator[None]:
    """transformers' models raise errors of every kind at a config or an input that does not suit them."""
    try:
        yield
    except (Unsupported, StartupError):
        raise
    except Exception as error:
        message = " ".join(str(error).split())[:300]
        raise Unsupported(f"transformers fails {doing} ({type(error).__name__}: {message})") from error


def call_attend(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    return module.attend(module, *args, **options), None


AttentionInterface.register(PAGED, call_attend)


def read_fields(source: ModelSource, hf: HfConfig) -> dict[str, Any]:
    """config.json as it is nested, with its overrides."""
    fields = _model_fields(json.loads((source.folder / "config.json").read_bytes()))
    text = fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields
    overrides = _model_fields(flatten_text_config(source.hf_overrides))
    if overrides.keys() & _ROPE_FIELDS:
        for name in _ROPE_FIELDS:
            overrides.pop(name, None)
            text.pop(name, None)
        overrides["rope_parameters"] = hf.fields["rope_parameters"]
    for name, value in overrides.items():
        if name in _OUTER_FIELDS or name in fields:
            fields[name] = value
        if name not in ("architectures", "model_type"):
            text[name] = value
    return fields


def _model_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A config within a config may have any name, such as `decoder`."""
    return {
        name: _model_fields(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _NOT_THE_MODEL
    }


def parse_config(fields: dict[str, Any]) -> Any:
    if str(fields.get("model_type")) not in CONFIG_MAPPING:
        raise Unsupported(
            f"transformers {transformers.__version__} does not know its model_type, and a checkpoint's own "
            "code is never run"
        )
    # Only as it reads a file does transformers bring older configs up to date.
    with tempfile.TemporaryDirectory() as folder, refusing_errors("to read its config"):
        Path(folder, "config.json").write_text(json.dumps(fields))
        config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        config.get_text_config()  # there may be several
    return config


def build_outline(fields: dict[str, Any], dtype: torch.dtype) -> Any:
    """Its parameters are on the meta device. The buffers that no checkpoint holds are on the CPU."""
    config = parse_config(fields)
    with refusing_errors("to build it"):
        model_class = _model_class(config, fields)
        if type(config.get_text_config()) is model_class.config_class:
            config = config.get_text_config()
        with torch.device("meta"):
            model = model_class._from_config(
                config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            )
        _refuse_own_attention(model)
        model.to("meta")  # some ways of making a tensor ignore the default device
        model.tie_weights()
        for tensor in model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()
    return model.eval().requires_grad_(False)


def _model_class(config: Any, fields: dict[str, Any]) -> Any:
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    names = [table[config.model_type] for table in tables if config.model_type in table]
    stored = fields.get("architectures") or names[:1]
    # The decoder of a larger model may have been saved alone.
    if stored and stored[0] in tables[0].values():
        decoder = getattr(transformers, stored[0])
        if decoder.config_class is type(config):
            return decoder
    if not names or getattr(config, "is_encoder_decoder", False):
        raise Unsupported("it is not a decoder-only language model")
    # Checkpoints that older code wrote spell the class otherwise: LLaMAForCausalLM, ExaoneForCausalLM.
    spellings = {name.lower(): name for name in names}
    for model_type in (config.model_type, fields["model_type"]):
        spellings.setdefault(f"{model_type.replace('_', '')}forcausallm", names[0])
    if (name := spellings.get(str(stored[0]).lower())) is None:
        raise Unsupported(f"it was saved from {stored[0]}, but transformers' decoder is {names[0]}")
    return getattr(transformers, name)


def _refuse_own_attention(model: nn.Module) -> None:
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    if not any(hasattr(own, "ALL_ATTENTION_FUNCTIONS") for own in sources if ".models." in own.__name__):
        raise Unsupported(NO_INTERFACE)


def choose_implementations(model: nn.Module, *, attention: str, experts: str) -> None:
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            config._attn_implementation_internal = attention
            config._experts_implementation_internal = experts


def context_length(config: Any) -> int:
    text = config.get_text_config()
    names = "max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions"
    length = next(filter(None, (getattr(text, name, None) for name in names)), None)
    if type(length) is not int or length < 2:
        raise Unsupported("its config gives no context length (max_position_embeddings)")
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards switch YaRN on without raising max_position_embeddings.
        return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))
    return length
