"""How much host memory this process may use, and how much it does."""

import os
from pathlib import Path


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


def resident_bytes() -> int:
    """This process's resident memory, without mapped files such as weights, which can be dropped."""
    fields = _read(Path("/proc/self/statm")).split()
    return (int(fields[1]) - int(fields[2])) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
