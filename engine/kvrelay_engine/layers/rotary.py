"""Rotary position embeddings: each scheme's frequencies, and the table that the kernels read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each of rotary_dim / 2 pairs
    magnitude: float  # scales both queries and keys
    max_positions: int
    across_halves: bool = False  # the pairs are the first of those that a whole head would have

    def table(self, num_positions: int, device: torch.device) -> Tensor:
        """float32 [num_positions, rotary_dim]: cosines, then sines. Angles are float32, as in training."""
        positions = torch.arange(num_positions, dtype=torch.float32, device=device)
        angles = positions[:, None] * torch.tensor(self.frequencies, dtype=torch.float32, device=device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude


# A scheme takes the unscaled frequencies, its parameters and the config's max_position_embeddings.
_Scheme = Callable[[Tensor, Mapping[str, Any], int], Rope]


def _default(frequencies: Tensor, parameters: Mapping[str, Any], max_positions: int) -> Rope:
    return Rope(tuple(frequencies.tolist()), 1.0, max_positions)


def _linear(frequencies: Tensor, parameters: Mapping[str, Any], max_positions: int) -> Rope:
    return Rope(tuple((frequencies / parameters["factor"]).tolist()), 1.0, max_positions)


def _dynamic(frequencies: Tensor, parameters: Mapping[str, Any], max_positions: int) -> Rope:
    """Dynamic NTK scaling changes nothing up to max_position_embeddings, which is all that is served.

    Past it the frequencies follow the sequence's length, so no cached key would stay valid.
    """
    return _default(frequencies, parameters, max_positions)


def _llama3(frequencies: Tensor, parameters: Mapping[str, Any], max_positions: int) -> Rope:
    """Pairs that made few turns over the original context are slowed; those that made many are kept."""
    turns = frequencies * (parameters["original_max_position_embeddings"] / math.tau)
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return Rope(
        tuple(torch.lerp(frequencies / parameters["factor"], frequencies, kept).tolist()), 1.0, max_positions
    )


def _yarn(frequencies: Tensor, parameters: Mapping[str, Any], max_positions: int) -> Rope:
    """Like llama3, but the blend is linear in the pair's index, and attention is sharpened."""
    original = parameters["original_max_position_embeddings"]
    factor = parameters["factor"] or max_positions / original
    num_pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        return num_pairs * math.log(original / (turns * math.tau), parameters["rope_theta"])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_makes(parameters.get("beta_fast") or 32)
    last = pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * num_pairs - 1)
    slowed = ((torch.arange(num_pairs) - first) / (last - first or 0.001)).clamp(0, 1)

    if parameters.get("attention_factor") is not None:
        magnitude = parameters["attention_factor"]
    elif parameters.get("mscale") and parameters.get("mscale_all_dim"):
        magnitude = sharpening(parameters["mscale"]) / sharpening(parameters["mscale_all_dim"])
    else:
        magnitude = sharpening(1)
    # Model cards switch YaRN on without raising max_position_embeddings.
    max_positions = max(max_positions, int(original * factor))
    return Rope(
        tuple(torch.lerp(frequencies, frequencies / factor, slowed).tolist()), magnitude, max_positions
    )


_SCHEMES: dict[str, _Scheme] = {
    "default": _default,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}


def _rotary_dim(factor: Any, head_dim: int, partial: bool) -> int:
    if factor in (None, 1):
        return head_dim
    if not partial:
        raise StartupError(
            "A partial_rotary_factor other than 1 is not supported for this architecture. Try --model-impl "
            "transformers."
        )
    rotary_dim = int(head_dim * factor) if isinstance(factor, float) and 0 < factor < 1 else 0
    if not rotary_dim or rotary_dim % 2:
        raise StartupError(
            f"partial_rotary_factor is {factor!r}, but must choose an even number of a head's {head_dim} "
            "features. Correct config.json or --hf-overrides."
        )
    return rotary_dim


def _read_proportional(parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """p-RoPE (arXiv 2410.06205): of a whole head's pairs, only the fastest turn."""
    whole = {"factor": 1.0, **parameters, "rope_type": "linear", "partial_rotary_factor": None}
    rope = read_rope(whole, head_dim, max_positions)
    num_pairs = _rotary_dim(parameters.get("partial_rotary_factor"), head_dim, partial=True) // 2
    return replace(rope, frequencies=rope.frequencies[:num_pairs], across_halves=True)


def read_rope(
    parameters: Mapping[str, Any],
    head_dim: int,
    max_positions: int,
    *,
    partial: bool = False,
    proportional: bool = False,
) -> Rope:
    """`partial` says that the family honours partial_rotary_factor, and `proportional`, `across_halves`."""
    rope_type = parameters["rope_type"]
    if proportional and rope_type == "proportional":
        return _read_proportional(parameters, head_dim, max_positions)
    if str(rope_type) not in _SCHEMES:
        raise StartupError(
            f"The rope type {rope_type!r} is not supported. Use one of {', '.join(_SCHEMES)}, or try "
            "--model-impl transformers."
        )
    if any(isinstance(value, Mapping) for value in parameters.values()):
        raise StartupError("Rope parameters that differ by layer type are not supported.")
    rotary_dim = _rotary_dim(parameters.get("partial_rotary_factor"), head_dim, partial)
    fault = f"The rope parameters {dict(parameters)} are not valid. Correct config.json or --hf-overrides."
    try:
        unscaled = 1 / parameters["rope_theta"] ** (
            torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        )
        rope = _SCHEMES[rope_type](unscaled, parameters, max_positions)
        if all(0 < value < math.inf for value in (*rope.frequencies, rope.magnitude)):
            return rope
    except (KeyError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise StartupError(fault) from error
    raise StartupError(fault)
