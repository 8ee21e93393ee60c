"""Reads config.json and its overrides into transformers' class for it, which knows the defaults."""

import json
from collections.abc import Mapping
from typing import Any

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError


def read_fields(source: ModelSource) -> dict[str, Any]:
    path = source.folder / "config.json"
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(
            f"Cannot read {path}: {error}. Give the folder of a Hugging Face model."
        ) from error
    if not isinstance(stored, dict):
        raise StartupError(f"{path} is not a JSON object. Download it again.")
    return _override(stored, source.hf_overrides)


def parse_fields(source: ModelSource, fields: Mapping[str, Any]) -> Any:
    """Only classes that ship with transformers are used, so a checkpoint's own code never runs."""
    from transformers import AutoConfig  # slow to import

    try:
        return AutoConfig.for_model(**fields)
    except Exception as error:  # its validators raise many types
        raise StartupError(
            f"The config of {source.name} is not valid: {error} Correct config.json or --hf-overrides."
        ) from error


def _override(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rope has an old spelling (rope_scaling, rope_theta) and a new one (rope_parameters).

    Given both, transformers drops one or falls back to its default theta, so they are merged here.
    """
    fields = {**stored, **overrides}
    scaling: Any = {}
    theta = None
    for layer in (stored, overrides):
        if "rope_scaling" in layer or "rope_parameters" in layer:
            scaling = layer.get("rope_scaling") or layer.get("rope_parameters") or {}
            if not isinstance(scaling, Mapping):
                raise StartupError(f"Rope parameters must be a JSON object, not {scaling!r}.")
            theta = scaling.get("rope_theta", layer.get("rope_theta", theta))
        else:
            theta = layer.get("rope_theta", theta)
    fields.pop("rope_scaling", None)
    fields.pop("rope_theta", None)
    fields["rope_parameters"] = dict(scaling) if theta is None else {**scaling, "rope_theta": theta}
    return fields
