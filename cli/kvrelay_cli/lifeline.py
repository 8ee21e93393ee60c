"""A child's end of its socket to the supervisor. It carries the reason for a failed start."""

import ctypes
import os
import signal
import sys
import threading

_PR_SET_PDEATHSIG = 1


def die_with_supervisor(lifeline: int) -> None:
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        # Unlike the thread below, this also ends a process that is stopped or stuck in a driver call.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def watch() -> None:
        try:
            os.read(lifeline, 1)  # the supervisor never writes, so this returns when it has gone
        finally:
            os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def report_failure(lifeline: int, message: str) -> None:
    os.write(lifeline, message.encode(errors="replace")[:4096])
