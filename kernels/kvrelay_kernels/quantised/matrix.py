"""The forms in which the kernels read quantised weights, whichever tool wrote them, and FP8 activations."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.quantised.fp4 import e2m1_values, pack_codes, recode_scales, scale_values, unpack_codes

GROUP_SIZES = (128, 64, 32)
FP8_BLOCK = 128  # features that share a scale in FP8 activations
_SCALE_ALIGNMENT = 16  # tokens
RUN_SLOTS = 32  # of 4 bits, in a run of words


class Fp8Scaling(Enum):
    """Which FP8 weights share a scale, for the layouts that can be multiplied by FP8 activations."""

    BLOCK = auto()  # blocks of 128 channels and 128 features, counted from the first of each
    CHANNEL = auto()  # each whole channel; a scale for a whole tensor is repeated for its channels


@dataclass(frozen=True, slots=True)
class Quantised:
    """A matrix, or one for each expert. A row is a run of slots, and each group of slots shares a scale.

    With 8 bits a weight is e4m3(code) * scale. With 4 it is (code - zero) * scale, and the zero point is
    kept in the lowest four bits of the scale, which a checkpoint's 16-bit scales leave empty.

    With 4-bit floats it is e2m1(code) * scale * the channel's scale, as `fp4` describes. The first row of
    `scales` is then the channels', and an entry of the others holds the bytes of four groups, lowest first.
    Those rows are padded with zeros to cover a multiple of 128 slots.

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
    fp4_group_size: int = 0  # 0 unless the codes are 4-bit floats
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
        fp4: bool = False,
    ) -> "Quantised":
        *experts, out_features, in_features = shape
        num_slots = num_groups * group_size
        num_rows = 1 + -(-num_slots // 128) * (32 // group_size) if fp4 else num_groups
        return cls(
            torch.empty(*experts, out_features, num_slots * bits // 16, dtype=torch.int16, device=device),
            torch.empty(*experts, num_rows, out_features, dtype=torch.float32, device=device),
            torch.empty(*experts, num_slots, dtype=torch.int32, device=device) if ordered else None,
            in_features,
            bits,
            dtype,
            fp8_scaling,
            torch.empty(1, dtype=torch.float32, device=device) if static else None,
            group_size if fp4 else 0,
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
        return self.fp4_group_size or self.num_slots // self.scales.shape[-2]

    @property
    def num_groups(self) -> int:
        return self.num_slots // self.group_size

    @property
    def entry_slots(self) -> int:
        """How many slots an entry of `scales` serves."""
        return 4 * self.fp4_group_size or self.group_size

    @property
    def constants(self) -> dict[str, int]:
        """What the functions in `tiles` need to know at compile time."""
        fp4 = bool(self.fp4_group_size)
        return {"BITS": self.bits, "SLOTS": self.num_slots, "GROUP": self.entry_slots, "FP4": fp4}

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

    def fill_fp4(self, rows: slice, codes: Tensor, scales: Tensor, global_scale: Tensor | float) -> None:
        """Takes uint8 codes [rows, num_slots], and e8m0 or e4m3 scales as float32 [rows, num_groups]."""
        codes, scale_bytes, units = recode_scales(codes.unflatten(1, (-1, self.group_size)), scales)
        self.words[rows] = pack_codes(codes.view(len(codes), -1, 4, 8)).flatten(1)
        padded = scale_bytes.new_zeros(len(codes), 4 * (len(self.scales) - 1))
        padded[:, : self.num_groups] = scale_bytes
        self.scales[0, rows] = units * global_scale
        self.scales.view(torch.int32)[1:, rows] = padded.view(torch.int32).T

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        """The reference for every kernel that reads this form."""
        groups = self._fp4_groups() if self.fp4_group_size else self._groups()
        slots = groups.flatten(-2).to(dtype)
        if self.order is None:
            return slots
        columns = (self.order.long() + 1)[..., None, :].expand_as(slots)  # padding goes to an extra first one
        return functional.pad(slots.new_empty(self.shape), (1, 0)).scatter_(-1, columns, slots)[..., 1:]

    def _groups(self) -> Tensor:
        runs, scales = self.words.unflatten(-1, (-1, 8)), self.scales.transpose(-1, -2)[..., None]
        planes = [runs >> shift & (1 << self.bits) - 1 for shift in range(0, 16, self.bits)]
        codes = torch.stack(planes, -2).flatten(-3).unflatten(-1, (-1, self.group_size))
        if self.bits == 8:
            return codes.to(torch.uint8).view(torch.float8_e4m3fn).float() * scales
        fields = scales.view(torch.int32)
        return (codes - (fields & 15)) * (fields & ~15).view(torch.float32)

    def _fp4_groups(self) -> Tensor:
        codes = unpack_codes(self.words.unflatten(-1, (-1, 8))).flatten(-3)
        entries = self.scales.view(torch.int32)[..., 1:, :].transpose(-1, -2)
        scale_bytes = entries.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        scales = scale_values(scale_bytes[..., : self.num_groups, None])
        weights = e2m1_values(codes).unflatten(-1, (-1, self.group_size)) * scales
        return weights * self.scales[..., 0, :, None, None]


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
