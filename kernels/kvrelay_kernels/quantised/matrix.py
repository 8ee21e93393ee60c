"""The forms in which the kernels read quantised weights, whichever tool wrote them, and FP8 activations."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.fp8 import FP8

GROUP_SIZES = (128, 64, 32)
FP8_BLOCK = 128  # features that share a scale in FP8 activations
_SCALE_ALIGNMENT = 16  # tokens


class Fp8Scaling(Enum):
    """Which FP8 weights share a scale, for the layouts that can be multiplied by FP8 activations."""

    BLOCK = auto()  # blocks of 128 channels and 128 features, counted from the first of each
    CHANNEL = auto()  # each whole channel; a scale for a whole tensor is repeated for its channels


@dataclass(frozen=True, slots=True)
class Quantised:
    """A matrix, or one for each expert. A row is a run of slots, and each group of slots shares a scale.

    With 8 bits a weight is e4m3(code) * scale. With 4 it is (code - zero) * scale, and the zero point is
    kept in the lowest four bits of the scale, which a checkpoint's 16-bit scales leave empty.

    Words go in runs of eight, and the i-th holds slots i, 8 + i and so on, lowest first. That is how tensor
    cores deal a row out to threads, so unpacking moves nothing between them.
    """

    words: Tensor  # int16 [..., out_features, num_slots * bits / 16]
    scales: Tensor  # float32 [..., num_groups, out_features]
    # int32 [..., num_slots]: each slot's input feature, or -1 for padding. None if slot i is feature i.
    order: Tensor | None
    in_features: int
    bits: int
    dtype: torch.dtype  # of the weights that it stands for, and so of the activations
    fp8_scaling: Fp8Scaling | None = None  # None if activations are not to be quantised
    input_scale: Tensor | None = None  # float32 [1]: the static scale of FP8 activations, for all experts
    # TMA descriptors of the words and scales, by box. They hold addresses, so new weights leave them valid.
    descriptors: dict[tuple[int, int], tuple[Any, Any]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def empty(
        cls,
        shape: tuple[int, ...],
        num_groups: int,
        group_size: int,
        *,
        bits: int,
        ordered: bool,
        device: torch.device,
        dtype: torch.dtype = torch.bfloat16,
        fp8_scaling: Fp8Scaling | None = None,
        static: bool = False,
    ) -> "Quantised":
        *experts, out_features, in_features = shape
        num_slots = num_groups * group_size
        return cls(
            torch.empty(*experts, out_features, num_slots * bits // 16, dtype=torch.int16, device=device),
            torch.empty(*experts, num_groups, out_features, dtype=torch.float32, device=device),
            torch.empty(*experts, num_slots, dtype=torch.int32, device=device) if ordered else None,
            in_features,
            bits,
            dtype,
            fp8_scaling,
            torch.empty(1, dtype=torch.float32, device=device) if static else None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights that it stands for."""
        return *self.words.shape[:-1], self.in_features

    @property
    def num_slots(self) -> int:
        return self.words.shape[-1] * 16 // self.bits

    @property
    def group_size(self) -> int:
        return self.num_slots // self.scales.shape[-2]

    @property
    def constants(self) -> dict[str, int]:
        """What the functions in `tiles` need to know at compile time."""
        return {"BITS": self.bits, "SLOTS": self.num_slots, "GROUP": self.group_size}

    def __len__(self) -> int:
        return self.words.shape[0]

    def __getitem__(self, expert: int | slice) -> "Quantised":
        order = None if self.order is None else self.order[expert]
        return replace(self, words=self.words[expert], scales=self.scales[expert], order=order)

    def fill(self, rows: slice, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        """Takes uint8 codes [rows, num_slots], and float32 scales and uint8 zeros [rows, num_groups]."""
        planes = codes.unflatten(1, (-1, 16 // self.bits, 8))
        if zeros is not None:
            planes = planes[:, :, 0::2] | planes[:, :, 1::2] << 4
            scales = (scales.view(torch.int32) & ~15 | zeros).view(torch.float32)
        self.words[rows].view(torch.uint8).unflatten(1, (-1, 8, 2)).copy_(planes.transpose(2, 3))
        self.scales[:, rows] = scales.T

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        """The reference for every kernel that reads this form."""
        runs, scales = self.words.unflatten(-1, (-1, 8)), self.scales.transpose(-1, -2)[..., None]
        planes = [runs >> shift & (1 << self.bits) - 1 for shift in range(0, 16, self.bits)]
        codes = torch.stack(planes, -2).flatten(-3).unflatten(-1, (-1, self.group_size))
        if self.bits == 4:
            fields = scales.view(torch.int32)
            weights = (codes - (fields & 15)) * (fields & ~15).view(torch.float32)
        else:
            weights = codes.to(torch.uint8).view(torch.float8_e4m3fn).float() * scales
        slots = weights.flatten(-2).to(dtype)
        if self.order is None:
            return slots
        columns = (self.order.long() + 1)[..., None, :].expand_as(slots)  # padding goes to an extra first one
        return functional.pad(slots.new_empty(self.shape), (1, 0)).scatter_(-1, columns, slots)[..., 1:]


@dataclass(frozen=True, slots=True)
class Fp8Activations:
    """Each run of 16 features is in the byte order of a `Quantised`, so the two multiply as they lie."""

    codes: Tensor  # e4m3 [num_tokens, features]
    scales: Tensor  # float32 [num_blocks, num_tokens rounded up]
    static_scale: Tensor | None = None  # every block gets this one, and is not measured

    @classmethod
    def empty(
        cls, num_tokens: int, features: int, device: torch.device, static_scale: Tensor | None = None
    ) -> "Fp8Activations":
        padded = num_tokens + -num_tokens % _SCALE_ALIGNMENT
        return cls(
            torch.empty(num_tokens, features, dtype=FP8, device=device),
            torch.empty(-(-features // FP8_BLOCK), padded, dtype=torch.float32, device=device),
            static_scale,
        )

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def pointers(self) -> tuple[Tensor, Tensor, int, Tensor | None]:
        """The arguments of `store_fp8`."""
        return self.codes.view(torch.uint8), self.scales, self.scales.stride(0), self.static_scale

    def dequantise(self) -> Tensor:
        """float32, with the features in their usual order."""
        num_tokens, features = self.shape
        values = self.codes.float().unflatten(1, (-1, 8, 2)).transpose(2, 3).flatten(1)
        return values * self.scales.T[:num_tokens].repeat_interleave(FP8_BLOCK, 1)[:, :features]
