"""Reads --speculate, and turns vLLM's --speculative-config into it."""

import re
from typing import Any

from kvrelay_cli.options import values
from kvrelay_core.config import AUTO_SPECULATION, DRAFT_METHODS, Speculation

MAX_DRAFTS = 7
_SETTING = re.compile(rf"(?P<method>\w+)(:(?P<head>.+))?:(?P<count>[1-{MAX_DRAFTS}])")
# These tune how vLLM drafts, and none changes an answer.
_TUNING_KEYS = frozenset({
    "attention_backend", "disable_by_batch_size", "disable_padded_drafter_batch", "draft_sample_method",
    "draft_tensor_parallel_size", "enforce_eager", "max_model_len", "moe_backend",
    "num_speculative_tokens_per_batch_size", "prompt_lookup_max", "prompt_lookup_min",
    "suffix_decoding_max_cached_requests", "suffix_decoding_max_spec_factor",
    "suffix_decoding_max_tree_depth", "suffix_decoding_min_token_prob", "use_local_argmax_reduction",
})  # fmt: skip


def speculation(text: str) -> Speculation | None:
    if text.lower() == "auto":
        return AUTO_SPECULATION
    if text.lower() in ("off", "false"):  # Helm's YAML reads a bare off as false
        return None
    if match := _SETTING.fullmatch(text):
        method = match["method"].lower()
        if method in DRAFT_METHODS and DRAFT_METHODS[method].has_checkpoint == bool(match["head"]):
            return Speculation(method, int(match["count"]), head=match["head"])
    raise ValueError(
        f"auto, off, or a method with 1 to {MAX_DRAFTS} drafts, such as mtp:3, suffix:4, ngram:4 or "
        "eagle3:MODEL:3"
    )


def from_vllm(text: str) -> str:
    """The value of --speculate for a --speculative-config. More drafts than a step takes become the most."""
    fields = {key: value for key, value in values.json_object(text).items() if value is not None}
    if unknown := sorted(fields.keys() - _TUNING_KEYS - {"method", "model", "num_speculative_tokens"}):
        raise ValueError(f"without {', '.join(unknown)}, which kvrelay's drafts do not have")
    method, count = _method_of(fields), fields.get("num_speculative_tokens")
    if method == "suffix" and fields.get("suffix_decoding_max_cached_requests") == 0:
        method, count = "ngram", count or MAX_DRAFTS  # it asks that no request draft from another
    if method == "suffix" and count is None:
        return "auto"
    if type(count) is not int or count < 1:
        raise ValueError('an object with a "num_speculative_tokens" of at least 1')
    head = f":{fields['model']}" if method == "eagle3" else ""
    return f"{method}{head}:{min(count, MAX_DRAFTS)}"


def _method_of(fields: dict[str, Any]) -> str:
    model = fields.get("model")
    method = str(fields.get("method") or ("ngram" if model in ("ngram", "[ngram]") else model and "eagle3"))
    method = "mtp" if method.endswith("_mtp") else method.removesuffix("_gpu")
    if method not in DRAFT_METHODS or (method == "eagle3" and not model):
        raise ValueError('an object whose "method" is suffix, ngram, mtp, or eagle3 with a "model"')
    return method
