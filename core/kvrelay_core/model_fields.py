"""A multimodal checkpoint's config.json nests the fields of its language model."""

from collections.abc import Mapping
from typing import Any

# These describe the checkpoint as a whole.
_OUTER_FIELDS = ("architectures", "model_type", "tie_word_embeddings")


def flatten_text_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """For a config or its overrides, so that an override of one nested field keeps the others."""
    nested = fields.get("text_config")
    if not isinstance(nested, Mapping):
        return dict(fields)
    outer = {name: value for name, value in fields.items() if name != "text_config"}
    inner = {name: value for name, value in nested.items() if value is not None or name not in outer}
    return outer | inner | {name: outer[name] for name in _OUTER_FIELDS if name in outer}
