"""Refuses an unsupported model before its weights are downloaded, in a process that may import torch."""

import json
import subprocess
import sys
from pathlib import Path

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError

_REFUSED = 3


def refuse_unsupported(source: ModelSource) -> None:
    arguments = [source.name, str(source.folder), json.dumps(source.hf_overrides)]
    check = subprocess.run([sys.executable, "-P", "-m", __name__, *arguments], capture_output=True, text=True)
    if check.returncode == _REFUSED:  # any other failure is the worker's to report
        raise StartupError(check.stdout.strip())


if __name__ == "__main__":
    from kvrelay_engine.models import read_model_config

    name, folder, overrides = sys.argv[1:]
    try:
        read_model_config(ModelSource(name, Path(folder), "", json.loads(overrides)))
    except StartupError as error:
        print(error)
        sys.exit(_REFUSED)
