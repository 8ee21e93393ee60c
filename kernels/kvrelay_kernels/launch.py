"""Every Triton launch goes through here, so that a dry run can compile all the kernels at once."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton

_dry_run: ContextVar[list[Any] | None] = ContextVar("dry_run", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    requested = _dry_run.get()
    # The default differs between Triton releases, and results must not.
    compiled = kernel.run(*args, grid=grid, warmup=requested is not None, enable_fp_fusion=True, **options)
    if requested is not None and compiled is not None:  # the interpreter compiles nothing
        requested.append(compiled)
    return compiled if requested is None else None  # what ran on a GPU, for a Relauncher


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
