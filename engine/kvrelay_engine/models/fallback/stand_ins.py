"""Runs a model that is on the meta device, on real inputs, with cheap random numbers for its weights."""

import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay_engine.models.fallback.outline import Unsupported

aten = torch.ops.aten

_POOL_SIZE = 1 << 20
_RANK = 16  # of a matrix's stand-in
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)


class StandIns(TorchDispatchMode):
    """While it is entered, an operation on a weight gets random values that depend on the weight's name.

    They take no memory, and a product costs as little as one of rank 16, so a model of any size runs in
    seconds. Unlike a trace of shapes, that shows what each result depends on.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        tensors = model.state_dict(keep_vars=True)
        self._names = {_storage(tensor): name for name, tensor in reversed(tensors.items())}
        self._vectors = {name for name, tensor in tensors.items() if tensor.squeeze().dim() < 2}
        self.gain = 1.0  # multiplies the vectors, such as a norm's weight
        self.index_shift = 0  # is added to arange(1), which is how a model would number a lone token
        self.on_use: Callable[[str], object] = lambda name: None

    def name_of(self, tensor: Tensor) -> str | None:
        """Tied weights have one name."""
        return self._names.get(_storage(tensor)) if tensor.is_meta else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if op is aten.convolution.default and args[1].shape[2:].numel() > 1:
            raise Unsupported("a convolution mixes its tokens outside attention")
        if "device" in kwargs:  # it may be a weight's
            kwargs["device"] = torch.device("cpu")
        if op in _PRODUCTS and (args[-1].is_meta or args[-2].is_meta):
            *bias, left, right = args
            product = self._product(left, right)
            return product + self._real(bias[0]) if bias else product
        result = op(*map(self._real, args), **{name: self._real(value) for name, value in kwargs.items()})
        if self.index_shift and op.overloadpacket is aten.arange and len(result) == 1:
            return result + self.index_shift
        return result

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        if not right.is_meta:
            return self._product(right.mT, left.mT).mT
        inputs, weight = self._real(left), self._real(right)
        rank = min(_RANK, *weight.shape[-2:])
        # In float64, a row's result does not depend on how many rows there are.
        narrow = inputs.double() @ weight[..., :rank].double() / (rank * weight.shape[-2]) ** 0.5
        return (narrow @ weight[..., :rank, :].double()).to(inputs.dtype)

    def _real(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._real(item) for item in value]
        if not isinstance(value, Tensor) or not value.is_meta:
            return value
        if name := self.name_of(value):
            self.on_use(name)
        if not value.is_floating_point():
            return torch.zeros((), dtype=value.dtype).expand(value.shape)
        if name not in self._vectors:
            return _matrix(value.shape, f"{name} {value.storage_offset()}").to(value.dtype)
        whole = _matrix([value.untyped_storage().nbytes() // value.itemsize], name).to(value.dtype) / 4
        whole = self.gain * (whole if "bias" in name else whole.exp())
        return whole.as_strided(value.shape, value.stride(), value.storage_offset())


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _matrix(shape: Sequence[int], seed: str) -> Tensor:
    """Each row is the one before it, moved along by one place."""
    pool = _pool(2 + sum(shape) // _POOL_SIZE)
    return pool.as_strided(shape, [1] * len(shape), zlib.crc32(seed.encode()) % _POOL_SIZE)


@cache
def _pool(num_runs: int) -> Tensor:
    return torch.randn(num_runs * _POOL_SIZE, generator=torch.Generator().manual_seed(0))


def noise(*shape: int) -> Tensor:
    """The same for the same shape, so that a model gets the same verdict at every start."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """To within that share of each row's largest value. NaN agrees with nothing."""
    if found.shape != expected.shape:
        return False
    largest = expected.nan_to_num(posinf=0, neginf=0).abs().amax(-1, keepdim=True)
    return bool(((found == expected) | ((found - expected).abs() <= tolerance * largest)).all())
