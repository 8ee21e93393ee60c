"""How much of the host's memory the CPU tier takes."""

from kvrelay_core.errors import StartupError
from kvrelay_rpc.memory import resident_bytes

_GIB = 1 << 30
# Several workers may share a machine, each with a tier of its own. On a CPU the pool is there too.
_DEFAULT_SHARE, _DEFAULT_MAX_BYTES = 1 / 8, 32 * _GIB
_CPU_DEFAULT_SHARE, _CPU_DEFAULT_MAX_BYTES = 1 / 16, _GIB


def cpu_tier_bytes(
    requested: int | None, limit_bytes: int, *, pool_bytes_on_host: int, num_ranks: int = 1
) -> int:
    """The size of the CPU tier of each of the `num_ranks` that a worker has on this machine."""
    if requested is None:
        if pool_bytes_on_host:
            return min(int(limit_bytes * _CPU_DEFAULT_SHARE / num_ranks), _CPU_DEFAULT_MAX_BYTES)
        return min(int(limit_bytes * _DEFAULT_SHARE / num_ranks), _DEFAULT_MAX_BYTES)
    room = max(0, limit_bytes // num_ranks - max(resident_bytes(), pool_bytes_on_host))
    if requested > room:
        users = "this process may use" if num_ranks == 1 else f"{num_ranks} ranks share, for each of them"
        raise StartupError(
            f"--cpu-cache-size is {requested / _GIB:.1f} GiB, but only {room / _GIB:.1f} GiB is left of the "
            f"{limit_bytes / _GIB:.1f} GiB of memory that {users}. "
            "Lower it, or raise the memory limit."
        )
    return requested
