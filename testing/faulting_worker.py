"""`kvrelay`, where SIGUSR1 makes the process that computes misbehave as the file $FAULT_FILE says."""

import os
import signal
import sys
from pathlib import Path

FAULT_VARIABLE = "FAULT_FILE"
COMMAND = (sys.executable, "-P", __file__)


def inflict(pid, fault_file, fault):
    """`fault` is the name of one of the functions below."""
    Path(fault_file).write_text(fault.__name__)
    os.kill(pid, signal.SIGUSR1)


def illegal_access(engine):
    """A real one: a kernel writes a terabyte past the pool, or the CPU writes to the read-only weights."""
    from kvrelay_kernels.driver import device_tensor

    if engine.hardware.is_gpu:
        device_tensor(engine.pools[0].data_ptr(), 1 << 40)[-1].fill_(1)
    else:
        write_to_weights(engine)


def write_to_weights(engine):
    engine.keeper.weights.allocator.arena.region.tensor(0, 4096).fill_(1)


def overwrite_weights(engine):
    """As only a process that has first made them writable can."""
    engine.keeper.weights.allocator.arena.region.set_writable(True)
    _stop_steps(engine)
    write_to_weights(engine)
    _die(engine)


def overwrite_pages(engine):
    """One word in some pages and snapshots. All of others, and of every live row, becomes NaN."""
    import torch

    _stop_steps(engine)
    for pool, cache in zip(engine.pools, engine.memory.caches, strict=True):
        if cache is not pool:
            cache.view(torch.uint8).fill_(255)
        pool[::7].view(torch.uint8).fill_(255)
        for page in pool[3::7][:64]:
            page.view(torch.uint8).view(-1)[-1] ^= 64
    _die(engine)


def overwrite_ledger(engine):
    """Each entry moves to the next page."""
    _stop_steps(engine)
    memory = engine.keeper.kept.on_host("ledger of pool 0").memory
    memory.move(48, 0, 48 * engine.layout.num_pages)
    _die(engine)


def _stop_steps(engine):
    """Waits for the steps in flight, so that none reads the damage. This thread launches no more."""
    import torch

    if engine.hardware.is_gpu:
        torch.cuda.synchronize()
    else:
        engine.executor._thread.submit(int).result()


def _die(engine):
    _stop_steps(engine)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    from kvrelay_cli.main import main
    from kvrelay_worker import process

    start_engine = process.start_engine

    def start_and_listen(*arguments, **options):
        engine = start_engine(*arguments, **options)
        signal.signal(
            signal.SIGUSR1, lambda *_: globals()[Path(os.environ[FAULT_VARIABLE]).read_text()](engine)
        )
        return engine

    process.start_engine = start_and_listen
    main()
