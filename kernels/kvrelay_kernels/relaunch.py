"""A cheaper launch, for the kernels that run in every step outside a CUDA graph."""

from typing import Any

from kvrelay_kernels.launch import launch


class Relauncher:
    """Launches one variant of a kernel. Most of what a Triton launch costs the host is finding the variant.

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
        if self._compiled is None:
            self._compiled = launch(self._kernel, grid, *args, **self._options)
        else:
            self._compiled[grid](*args, *self._constants)
