"""Launches Triton kernels. Every launch goes through here, so that a dry run can compile them all at once."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
from triton.runtime.cache import triton_key

from kvrelay_kernels.ptxas import split_packed_integers

triton.knobs.runtime.add_stages_inspection_hook = split_packed_integers

_dry_run: ContextVar[list[Any] | None] = ContextVar("dry_run", default=None)
_NO_HOOKS = None, None, None  # the metadata and the two callbacks of Triton's own profiler


def start_triton() -> None:
    """Does what a first launch would do on the host: hashes Triton's own 400 MB, and loads its driver."""
    triton_key()
    _ = triton.runtime.driver.active


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    requested = _dry_run.get()
    # The default differs between Triton releases, and results must not.
    compiled = kernel.run(*args, grid=grid, warmup=requested is not None, enable_fp_fusion=True, **options)
    if requested is not None and compiled is not None:  # the interpreter compiles nothing
        requested.append(compiled)
    return compiled if requested is None else None  # what ran on a GPU, for a Relauncher


def cdiv(count: int, size: int) -> int:
    """For launchers. Triton's own is wrapped for use in kernels, which costs microseconds a call."""
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    """For launchers, as `cdiv` is. Like Triton's, it leaves 0 as it is."""
    return 1 << (count - 1).bit_length() if count else 0


class Relauncher:
    """Launches one variant of a kernel, without Triton's costly search for it.

    The caller vouches that every call is for the same one: the same device and dtypes, and no specialising
    on a count or an alignment that may vary. Constants are given here, and declared last in the kernel.
    After its first real launch it ignores `compile_only`.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel = kernel
        self._options = options
        self._constants = [options[name] for name in kernel.arg_names if name in options]
        self._compiled: Any = None

    def __call__(self, grid: tuple[int, int, int], *args: Any) -> None:
        if (compiled := self._compiled) is None:
            self._compiled = launch(self._kernel, grid, *args, **self._options)
            return
        driver = triton.runtime.driver.active
        stream = driver.get_current_stream(driver.get_current_device())
        compiled.run(
            *grid, stream, compiled.function, compiled.packed_metadata, *_NO_HOOKS, *args, *self._constants
        )


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Launches inside run nothing and compile in parallel. On exit the list holds the compiled kernels."""
    kernels: list[Any] = []
    token = _dry_run.set(kernels)
    try:
        with ThreadPoolExecutor(_num_cores()) as pool, triton.AsyncCompileMode(pool):
            yield kernels
    finally:
        _dry_run.reset(token)
    compiled = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels]
    kernels[:] = {kernel.hash: kernel for kernel in compiled}.values()


def build_launchers(kernels: list[Any]) -> None:
    """Fill Triton's cache of C launch stubs in parallel; first launches would build them one by one."""
    build = triton.runtime.driver.active.launcher_cls
    with ThreadPoolExecutor(_num_cores()) as pool:
        list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), kernels))


def _num_cores() -> int:
    return len(os.sched_getaffinity(0))
