"""Turns MODEL, a folder or a Hugging Face name, into files on this machine."""

import re
from pathlib import Path

from kvrelay_cli.hub import preflight
from kvrelay_cli.hub.files import CONFIG, describe_model, refuse_undeclared_quantization
from kvrelay_cli.options.settings import Settings
from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError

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
        # Resolved, so that a restarted worker gets the same weights after a link such as `latest` has moved.
        source = describe_model(name, folder.resolve(), overrides)
        if weights:
            refuse_undeclared_quantization(source)
        return source
    if folder.exists():
        raise StartupError(f"{name} is a file. Give the folder that holds {CONFIG} and the safetensors.")
    if not _HUB_NAME.fullmatch(name):
        raise StartupError(f"{name} is neither a folder nor a Hugging Face name such as Qwen/Qwen3-8B.")

    from kvrelay_cli.hub.download import Repository  # slow to import

    repository = Repository(name, revision)
    repository.fetch_metadata(for_weights=weights)
    source = describe_model(name, repository.folder, overrides)
    if weights:
        refuse_undeclared_quantization(source)
        if not repository.has_weights():
            preflight.refuse_unsupported(source, needs_cuda=settings.get("device") == "cuda")
            repository.fetch_weights()
    return source
