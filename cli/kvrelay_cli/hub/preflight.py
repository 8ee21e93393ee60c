"""Refuses a model and settings that cannot be served here, before the weights are downloaded.

The checks need torch, which the supervisor must not load, so they run in a process of their own.
"""

import pickle
import subprocess
import sys
from collections.abc import Sequence

from kvrelay_core.config import EngineConfig, ModelSource, RouterConfig
from kvrelay_core.errors import StartupError

_REFUSED = 3


def refuse_unsupported(
    source: ModelSource, engines: Sequence[EngineConfig], router: RouterConfig | None
) -> None:
    request = pickle.dumps((source, engines, router))
    check = subprocess.run([sys.executable, "-P", "-m", __name__], input=request, capture_output=True)
    if check.returncode == _REFUSED:  # any other failure is the worker's to report
        raise StartupError(check.stdout.decode().strip())


def _check(source: ModelSource, engines: Sequence[EngineConfig], router: RouterConfig | None) -> None:
    from kvrelay_engine.preflight import check_without_weights

    for engine in engines:
        check_without_weights(source, engine)
    if router is not None:
        from kvrelay_router.served_model import load_served_model

        load_served_model(router)


if __name__ == "__main__":
    try:
        _check(*pickle.load(sys.stdin.buffer))
    except StartupError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(_REFUSED)
