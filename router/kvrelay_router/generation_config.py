"""The sampling defaults, from the model's generation_config.json and from the flags that replace it."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvrelay_core.config import RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_router import limits

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"


class _SamplingDefaults(msgspec.Struct, omit_defaults=True):
    """Workers trust them, so they have a request's bounds."""

    temperature: limits.Temperature | None = None
    top_k: limits.TopK | None = None
    top_p: limits.Probability | None = None
    min_p: limits.Probability | None = None
    repetition_penalty: limits.RepetitionPenalty | None = None
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None  # caps every request's max_tokens


def sampling_defaults(config: RouterConfig, own: Mapping[str, Any]) -> dict[str, Any]:
    """`own` is what the model's file holds. Its max_new_tokens is left out, as it would cut answers short."""
    defaults: dict[str, Any] = {}
    if config.generation_config == "auto":
        defaults = _checked({**own, "max_new_tokens": None}, config.model.folder / _FILE)
    elif config.generation_config != "vllm":
        path = Path(config.generation_config).expanduser() / _FILE
        try:
            defaults = _checked(json.loads(path.read_bytes()), path)
        except (OSError, ValueError) as error:
            raise StartupError(
                f"Cannot read {path}: {error}. Give --generation-config auto, vllm, or that file's folder."
            ) from error
    overrides = config.override_generation_config
    if others := overrides.keys() - set(_SamplingDefaults.__struct_fields__):
        logger.warning("As in vLLM, --override-generation-config ignores %s.", ", ".join(sorted(others)))
    kept = {name: value for name, value in defaults.items() if name not in overrides}  # a null removes one
    return kept | _checked(overrides, "--override-generation-config")


def _checked(settings: Any, source: Path | str) -> dict[str, Any]:
    try:  # not strictly, so that a top_k of 50.0 passes
        return msgspec.to_builtins(msgspec.convert(settings, _SamplingDefaults, strict=False))
    except msgspec.ValidationError as error:
        raise StartupError(f"{source} has a bad sampling default: {error}. Correct or remove it.") from error
