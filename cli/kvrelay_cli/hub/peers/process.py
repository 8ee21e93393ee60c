"""Runs the fetch in a process of its own.

A worker forks later, which gRPC's state and threads do not survive, and a supervisor must not load torch.
"""

import logging
import os
import pickle
import subprocess
import sys
from subprocess import PIPE, STDOUT
from typing import IO, cast

from kvrelay_cli.hub.download import Repository
from kvrelay_cli.options.settings import Settings
from kvrelay_rpc.orphans import die_with_parent

logger = logging.getLogger(__name__)


def fetch_from_peers(repository: Repository, settings: Settings, *, hub_has_failed: bool = False) -> None:
    """Whatever goes wrong is only logged. The files that are still missing are left to the Hub."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT) as child:
        try:
            with cast(IO[bytes], child.stdin) as request:
                pickle.dump((repository, settings, hub_has_failed), request)
            last_words = _relay_log(cast(IO[bytes], child.stdout))
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        logger.warning("Fetching from peers failed with exit code %d. %s", child.returncode, last_words)


def _relay_log(output: IO[bytes]) -> str:
    """Logs the child's records in this process's format. Returns its last other line, such as an error."""
    other = ""
    for line in output:
        text = line.decode(errors="replace").rstrip()
        level, _, message = text.partition(" ")
        if level in ("INFO", "WARNING"):
            logger.log(getattr(logging, level), "%s", message)
        else:
            other = text
    return other


def _main() -> None:
    die_with_parent()
    repository, settings, hub_has_failed = pickle.load(sys.stdin.buffer)

    import uvloop

    from kvrelay_cli.hub.peers.fetch import fetch_weights
    from kvrelay_cli.options.credentials import cluster_credentials

    async def fetch() -> None:
        names, credentials = settings.get("weights-from"), cluster_credentials(settings)
        await fetch_weights(repository, names, credentials, hub_has_failed=hub_has_failed)
        os._exit(0)  # an orderly exit would wait for threads that a silent Hub or name server holds

    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("kvrelay_cli").setLevel(logging.INFO)
    uvloop.run(fetch())


if __name__ == "__main__":
    _main()
