"""`kvrelay`, with an engine that misbehaves in any step that admits a sequence with one of these seeds."""

import os
import time
from pathlib import Path

CRASH_SEED, HANG_SEED, SLOW_SEED = 9001, 9002, 9003
SLOW_STEP_S = 6
# While this named pipe exists, a step that hangs does so by reading it.
PIPE_VARIABLE = "TEST_PIPE"


def misbehave(seeds):
    if CRASH_SEED in seeds:
        raise RuntimeError("an illegal memory access was encountered")
    if SLOW_SEED in seeds:
        deadline_s = time.monotonic() + SLOW_STEP_S
        while time.monotonic() < deadline_s:
            sum(range(10_000))
    if HANG_SEED in seeds and (pipe := Path(os.environ[PIPE_VARIABLE])).exists():
        pipe.read_bytes()


if __name__ == "__main__":
    from kvrelay_cli.main import main
    from kvrelay_engine.runner.model_runner import ModelRunner

    forward = ModelRunner.forward

    def faulty_forward(self, plan, fence=None):
        misbehave({admission.params.seed for admission in plan.admissions})
        return forward(self, plan, fence)

    ModelRunner.forward = faulty_forward
    main()
