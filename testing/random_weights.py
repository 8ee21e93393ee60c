"""Random quantised matrices, scaled so that a product with them keeps the size of its inputs."""

import math

import torch

from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.quantised import GROUP_SIZES, Fp8Scaling, Quantised

FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}


def random_weights(shape, form, device, dtype=torch.bfloat16):
    """`form` is an Fp8Scaling, 4 for integers, "mxfp4", "nvfp4", or 16 for a plain tensor.

    `shape` may start with experts.
    """
    *experts, channels, features = shape
    if form == 16:
        return torch.empty(shape, dtype=dtype, device=device).normal_(0, features**-0.5)
    group_size = FP4_GROUPS.get(form) or next(size for size in GROUP_SIZES if features % size == 0)
    num_groups, bits, scaling = (
        features // group_size,
        *((8, form) if isinstance(form, Fp8Scaling) else (4, None)),
    )
    weights = Quantised.empty(
        shape,
        num_groups,
        group_size,
        bits=bits,
        ordered=False,
        device=device,
        dtype=dtype,
        fp8_scaling=scaling,
        fp4=form in FP4_GROUPS,
    )
    for matrix in [weights[index] for index in range(math.prod(experts))] if experts else [weights]:
        scales = (0.5 + torch.rand(channels, num_groups, device=device)) * features**-0.5
        if form in FP4_GROUPS:
            fill_with_fp4(matrix)
            continue
        if form == 4:
            codes = torch.randint(16, (channels, features), dtype=torch.uint8, device=device)
            matrix.fill(
                slice(None),
                codes,
                (scales / 6).half().float(),
                torch.randint_like(codes[:, :num_groups], 6, 10),
            )
            continue
        height, width = (128, 128 // group_size) if form is Fp8Scaling.BLOCK else (1, num_groups)
        scales = scales[::height, ::width].repeat_interleave(height, 0).repeat_interleave(width, 1)
        codes = (torch.randn(channels, features, device=device) * 70).clamp_(-448, 448).to(FP8)
        matrix.fill(slice(None), codes.view(torch.uint8), scales[:channels, :num_groups] / 70, None)
    return weights


def fill_with_fp4(matrix):
    """Each half of the rows has a global scale of its own, as fused projections do."""
    device, middle = matrix.words.device, len(matrix) // 2
    for rows in (slice(0, middle), slice(middle, len(matrix))):
        count = rows.stop - rows.start
        codes = torch.randint(16, (count, matrix.num_slots), dtype=torch.uint8, device=device)
        scales = (torch.rand(count, matrix.num_groups, device=device) * 3).exp2().to(FP8).float()
        matrix.fill_fp4(rows, codes, scales, (0.5 + torch.rand(()).item()) * matrix.in_features**-0.5 / 12)


def widen(weights):
    return weights.dequantise(torch.float32) if isinstance(weights, Quantised) else weights.float()


def rounded_to_fp8(values, static_scale=None):
    """float32, as torch rounds each block of 128 features."""
    if static_scale is not None:
        return (values.float() / static_scale).clamp(-448, 448).to(FP8).float() * static_scale
    size = values.shape[-1]
    blocks = torch.nn.functional.pad(values.float(), (0, -size % 128)).unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return ((blocks / scales).to(FP8).float() * scales).flatten(-2)[..., :size]
