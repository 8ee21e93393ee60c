"""Reads a YAML file of options as people save it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_core.errors import StartupError
from kvrelay_rpc.user_files import read_text, scalar_text, tidy_yaml, yaml_errors


@dataclass(frozen=True, slots=True)
class ConfigEntry:
    key: str
    texts: list[str]  # the value as it would follow a flag, or each item of a list
    line: int
    is_nested: bool  # then its one text is JSON
    blocks: "list[list[ConfigEntry]] | None" = None  # of `models`: each model's own entries


def read_config_file(path: Path) -> list[ConfigEntry]:
    """The file's entries. Scalars stay text, since YAML would make a number of the key 0123."""
    import yaml  # most starts have no file

    class Loader(yaml.SafeLoader):
        pass

    # In hf-overrides, 1e6 is a number, as it is in JSON. PyYAML wants a dot and a sign.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), None)
    with yaml_errors(path, "option"):
        loader = Loader(tidy_yaml(read_text(path, "options file")))
        root = loader.get_single_node()
        if root is None or root.tag.endswith(":null"):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must hold lines of `option: value`, with a space after the colon.")
        return _entries(root, loader, path)


def _entries(mapping: Any, loader: Any, path: Path) -> list[ConfigEntry]:
    entries = []
    for key, value in mapping.value:
        name, line = key.value if isinstance(key.value, str) else "", key.start_mark.line + 1
        items = value.value if value.id == "sequence" else [value]
        if name == "models" and all(item.id == "mapping" for item in items):
            entries.append(
                ConfigEntry(name, [], line, True, [_entries(item, loader, path) for item in items])
            )
            continue
        if is_nested := not all(item.id == "scalar" for item in items):
            texts = [json.dumps(loader.construct_object(value, deep=True), default=str)]
        else:
            texts = [scalar_text(item, f"{path}, line {line},") for item in items]
        entries.append(ConfigEntry(name, texts, line, is_nested))
    return entries
