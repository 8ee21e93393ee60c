"""Which of a model's files hold its weights."""

import json
from pathlib import Path

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[str] | None:
    """None if there is neither the single file nor a readable index.

    An index beside the single file is left from an earlier save, unless it lists that file: quantisation
    tools add the MTP layer and the vision tower to it as shards of their own.
    """
    try:
        listed = sorted(set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        listed = []
    if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in listed:
        return [SINGLE_FILE]
    return listed if listed and all(isinstance(name, str) for name in listed) else None
