"""vLLM's way to give a JSON option field by field: `--name.outer.inner VALUE`, or `--name.list+ A,B`."""

import contextlib
import json
from typing import Any

from kvrelay_cli.options import values

# vLLM's flags that are one field of a JSON option.
FIELD_FLAGS = {
    "spec-method": ("speculative-config", "method"),
    "spec-model": ("speculative-config", "model"),
    "spec-tokens": ("speculative-config", "num_speculative_tokens"),
}


def with_field(whole: str, path: str, text: str) -> str:
    """The JSON object `whole`, with one more field. Raises ValueError saying what it expected."""
    fields = root = values.json_object(whole)
    *outer, last = path.removesuffix("+").split(".")
    for key in outer:
        if not isinstance(fields := fields.setdefault(key, {}), dict):
            raise ValueError(f"a field of an object, which {key} is not")
    if not path.endswith("+"):
        fields[last] = _value(text)
    elif isinstance(items := fields.setdefault(last, []), list):
        items += text.split(",")
    else:
        raise ValueError(f"an item of a list, which {last} is not")
    return json.dumps(root)


def _value(text: str) -> Any:
    # A chat template would take the text "False" for true.
    for parse in (json.loads, {"True": True, "False": False}.__getitem__, values.count):
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            return parse(text)
    return text
