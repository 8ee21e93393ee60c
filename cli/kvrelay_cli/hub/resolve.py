"""Turns MODEL, a folder or a Hugging Face name, into files on this machine."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvrelay_cli.options.settings import Settings
from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def resolve_model(settings: Settings, *, weights: bool) -> ModelSource:
    name, revision = settings.get("model"), settings.get("revision")
    overrides = settings.get("hf-overrides", {})
    if name is None:
        raise StartupError("Name a model, as in `kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct`.")
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise StartupError(f"--revision is for a Hugging Face name, but {name} is a folder. Drop it.")
        if not (folder / CONFIG).is_file():
            raise StartupError(f"{name} has no {CONFIG}. Give the folder that holds the config and weights.")
        return _describe(name, folder.absolute(), overrides)
    if folder.exists():
        raise StartupError(f"{name} is a file. Give the folder that holds {CONFIG} and the safetensors.")
    if not _HUB_NAME.fullmatch(name):
        raise StartupError(f"{name} is neither a folder nor a Hugging Face name such as Qwen/Qwen3-8B.")

    from kvrelay_cli.hub.download import Repository  # slow to import
    from kvrelay_cli.hub.preflight import refuse_unsupported

    repository = Repository(name, revision)
    repository.fetch_metadata()
    source = _describe(name, repository.folder, overrides)
    if weights and not repository.has_weights():
        refuse_unsupported(source)
        repository.fetch_weights()
    return source


def _describe(name: str, folder: Path, overrides: Mapping[str, Any]) -> ModelSource:
    vocabulary = (TOKENIZER,) if (folder / TOKENIZER).exists() else OLDER_TOKENIZER_FILES
    digest = hashlib.sha256(json.dumps(overrides, sort_keys=True).encode())
    for file in (CONFIG, *vocabulary, *TOKENIZER_SETTINGS):
        try:
            digest.update(file.encode() + hashlib.sha256((folder / file).read_bytes()).digest())
        except FileNotFoundError:
            continue
        except OSError as error:
            raise StartupError(f"Cannot read {folder / file}: {error.strerror}.") from None
    return ModelSource(name, folder, digest.hexdigest(), overrides)
