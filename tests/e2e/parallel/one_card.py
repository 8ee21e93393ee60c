"""`kvrelay`, but a node's forked ranks all take the first card, and pass for different machines with NCCL."""

import os

if __name__ == "__main__":
    from kvrelay_cli.main import main
    from kvrelay_worker.ranks import processes

    list_gpus = processes._list_gpus
    processes._list_gpus = lambda _: list_gpus(1)[:1]
    os.register_at_fork(after_in_child=lambda: os.environ.update(NCCL_HOSTID=f"pid{os.getpid()}"))
    main()
