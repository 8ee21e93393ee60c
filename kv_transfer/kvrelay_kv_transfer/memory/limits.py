"""How much host memory this process may use."""

import os
from pathlib import Path

from kvrelay_core.errors import StartupError

_GIB = 1 << 30
# Several workers may share a machine, each with a tier of its own. On a CPU the pool is there too.
_DEFAULT_SHARE, _DEFAULT_MAX_BYTES = 1 / 8, 32 * _GIB
_CPU_DEFAULT_SHARE, _CPU_DEFAULT_MAX_BYTES = 1 / 16, _GIB


def memory_limit_bytes(root: Path = Path("/")) -> int:
    """The least of the machine's memory and the limits of this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # cgroup v2, or v1's memory hierarchy
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if (limit := _read(root / "sys/fs/cgroup" / controllers / folder / name).strip()).isdigit():
                    limits.append(int(limit))
    return min(limits)


def cpu_tier_bytes(
    requested: int | None, limit_bytes: int, *, pool_bytes_on_host: int, num_ranks: int = 1
) -> int:
    """The size of the CPU tier of each of the `num_ranks` that a worker has on this machine."""
    if requested is None:
        if pool_bytes_on_host:
            return min(int(limit_bytes * _CPU_DEFAULT_SHARE / num_ranks), _CPU_DEFAULT_MAX_BYTES)
        return min(int(limit_bytes * _DEFAULT_SHARE / num_ranks), _DEFAULT_MAX_BYTES)
    room = max(0, limit_bytes // num_ranks - max(_resident_bytes(), pool_bytes_on_host))
    if requested > room:
        users = "this process may use" if num_ranks == 1 else f"{num_ranks} ranks share, for each of them"
        raise StartupError(
            f"--cpu-cache-size is {requested / _GIB:.1f} GiB, but only {room / _GIB:.1f} GiB is left of the "
            f"{limit_bytes / _GIB:.1f} GiB of memory that {users}. "
            "Lower it, or raise the memory limit."
        )
    return requested


def _resident_bytes() -> int:
    """This process's resident memory, without mapped files such as weights, which can be dropped."""
    fields = _read(Path("/proc/self/statm")).split()
    return (int(fields[1]) - int(fields[2])) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
