"""A child's end of its socket to the supervisor. It carries the reason for a failed start."""

import os
import threading

from kvrelay_rpc.orphans import die_with_parent


def die_with_supervisor(lifeline: int) -> None:
    os.set_inheritable(lifeline, False)
    die_with_parent()

    def watch() -> None:
        try:
            os.read(lifeline, 1)  # the supervisor never writes, so this returns when it has gone
        finally:
            os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def report_failure(lifeline: int, message: str) -> None:
    os.write(lifeline, message.encode(errors="replace")[:4096])
