"""For --deterministic: gives a token the same bits from torch's own operations, whatever shares its step."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_GPU_TILE_ROWS = 64
_CPU_TILE_ROWS = 16

# They choose the order of their sums by the number of rows. Each takes that argument a row at a time.
_PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "addmm": 1}
_REDUCTIONS = frozenset({"sum", "mean", "var", "std", "norm", "linalg_vector_norm", "logsumexp"})
# On a CPU, their vector and scalar forms round differently, and an element's place decides which it gets.
_ELEMENTWISE = frozenset({
    "exp", "expm1", "log", "log1p", "pow", "__pow__", "sigmoid", "log_sigmoid", "silu", "gelu", "elu", "mish",
    "softplus", "tanh", "erf", "sin", "cos",
})  # fmt: skip


class BatchInvariant(TorchFunctionMode):
    """Runs the operations that depend on the size of their input on pieces of one size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        index = _PRODUCTS.get(name, 0)
        x = args[index] if len(args) > index else None
        if (
            not isinstance(x, Tensor)
            or x.dim() < 2
            or not x.is_floating_point()
            or not x.numel()
            or "out" in kwargs
        ):
            return func(*args, **kwargs)

        def apply(piece: Tensor) -> Any:
            return func(*args[:index], piece, *args[index + 1 :], **kwargs)

        if name in _PRODUCTS and args[index + 1].dim() == 2:
            return _in_tiles(apply, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        if name in _REDUCTIONS and _keeps_rows(name, x, args, kwargs):
            return _in_tiles(apply, x)
        if name in _ELEMENTWISE and x.is_cpu and not any(isinstance(own, Tensor) for own in args[1:]):
            return torch.cat([apply(row) for row in x.split(1)])
        return func(*args, **kwargs)


def _keeps_rows(name: str, x: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    place = 2 if "norm" in name else 1  # after the order
    dims = kwargs.get("dim", args[place] if len(args) > place else None)
    if isinstance(dims, int):
        dims = [dims]
    return all(dim % x.dim() for dim in dims or [0])


def _in_tiles(apply: Any, x: Tensor) -> Tensor:
    size = _CPU_TILE_ROWS if x.is_cpu else _GPU_TILE_ROWS
    padded = functional.pad(x, (0, 0) * (x.dim() - 1) + (0, -len(x) % size)).contiguous()
    return torch.cat([apply(tile) for tile in padded.split(size)])[: len(x)]
