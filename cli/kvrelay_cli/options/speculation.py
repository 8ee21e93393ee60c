"""Reads --speculate, and turns vLLM's --speculative-config into it."""

import re
from typing import Any

from kvrelay_cli.options import values
from kvrelay_core.config import AUTO_SPECULATION, DRAFT_METHODS, MAX_DRAFTS, Speculation

_SETTING = re.compile(rf"(?P<method>\w+)(:(?P<head>.+))?:(?P<count>[1-{MAX_DRAFTS}])")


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


def from_vllm(text: str) -> str | None:
    """The value of --speculate for a --speculative-config, or None for a method that kvrelay lacks.

    Drafts change no answer, so neither does a key that is ignored. More than a step takes become the most.
    """
    fields = values.json_object(text)
    method, count = _method_of(fields), fields.get("num_speculative_tokens")
    if method not in DRAFT_METHODS:
        return None
    if method == "suffix" and fields.get("suffix_decoding_max_cached_requests") == 0:
        method, count = "ngram", count or MAX_DRAFTS  # it asks that no request draft from another
    if method == "suffix" and count is None:
        return "auto"
    if type(count) is not int or count < 1:
        raise ValueError('an object with a "num_speculative_tokens" of at least 1')
    head = f":{fields['model']}" if method == "eagle3" else ""
    return f"{method}{head}:{min(count, MAX_DRAFTS)}"


def _method_of(fields: dict[str, Any]) -> str:
    method, model = str(fields.get("method") or ""), str(fields.get("model") or "")
    if not model and method in ("", "eagle3"):
        raise ValueError('an object with a "model"' + ("" if method else ' or a "method"'))
    if not method:  # vLLM tells it from the model's name
        method = "eagle3" if "eagle3" in model.lower() else model
    return "mtp" if method.endswith("_mtp") else method.strip("[]").removesuffix("_gpu")
