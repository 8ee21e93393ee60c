"""Refuses a model that cannot run here before its weights are downloaded, in a process with torch."""

import json
import subprocess
import sys
from pathlib import Path

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError

_REFUSED = 3


def refuse_unsupported(source: ModelSource, *, needs_cuda: bool) -> None:
    arguments = [source.name, str(source.folder), json.dumps(source.hf_overrides), "cuda" * needs_cuda]
    check = subprocess.run([sys.executable, "-P", "-m", __name__, *arguments], capture_output=True, text=True)
    if check.returncode == _REFUSED:  # any other failure is the worker's to report
        raise StartupError(check.stdout.strip())


if __name__ == "__main__":
    import torch

    from kvrelay_engine.models import read_model_config

    name, folder, overrides, needs_cuda = sys.argv[1:]
    try:
        read_model_config(ModelSource(name, Path(folder), "", json.loads(overrides)))
        if needs_cuda and not torch.cuda.is_available():
            built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
            raise StartupError(
                f"torch {torch.__version__} is built for {built_for}, and finds no GPU that it can use. "
                "Install a newer driver or a torch for the CUDA that `nvidia-smi` shows, or use --device cpu."
            )
    except StartupError as error:
        print(error)
        sys.exit(_REFUSED)
