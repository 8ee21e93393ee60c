"""Makes the results of transformers' rotary modules depend on a token's position alone.

Some choose their frequencies by the longest position in the batch. Here that is always a given `last` one.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Angles: TypeAlias = Tensor | tuple[Tensor, ...]  # complex, or cosines and sines; each [..., tokens, 1, size]
_TOKEN_AXIS = -3


@dataclass(frozen=True, slots=True)
class RopeCall:
    """A rotary module, and what it is asked for apart from the positions."""

    module: str
    options: tuple[tuple[str, Any], ...]  # such as the type of layer
    axes: tuple[int, ...]  # of the positions, before the tokens'. A text has the same position on each


class PinnedRope:
    def __init__(self, name: str, module: nn.Module) -> None:
        self._name, self._forward = name, module.forward
        self._signature = inspect.signature(module.forward)

    def read_call(self, *args: Any, **kwargs: Any) -> tuple[RopeCall, Tensor, torch.dtype]:
        """Also the positions, [num_tokens], and the dtype of the hidden states."""
        (_, like), (_, positions), *options = self._signature.bind(*args, **kwargs).arguments.items()
        call = RopeCall(self._name, tuple(options), tuple(positions.shape[:-2]))
        return call, positions[(0,) * len(call.axes)][:, 0], like.dtype

    def compute(self, call: RopeCall, positions: Tensor, last: int, dtype: torch.dtype) -> Angles:
        """On the CPU. Later positions than `last` get its angles."""
        padded = torch.cat([positions.clamp(max=last), positions.new_tensor([last])])
        like = torch.empty(len(padded), 1, 1, dtype=dtype)
        angles = self._forward(like, padded[:, None].expand(*call.axes, -1, 1), **dict(call.options))
        return select(angles, torch.arange(len(positions)))


def rotary_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Those of the usual form. Any other is run as it is, and the trace checks it like the rest."""
    for name, module in model.named_modules():
        is_rotary = hasattr(module, "rope_type") and not module.state_dict()
        if is_rotary and list(inspect.signature(module.forward).parameters)[1:2] == ["position_ids"]:
            yield name, module


def select(angles: Angles, tokens: Tensor) -> Angles:
    if isinstance(angles, Tensor):
        return angles.index_select(_TOKEN_AXIS, tokens)
    return tuple(part.index_select(_TOKEN_AXIS, tokens) for part in angles)


def parts(angles: Angles) -> tuple[Tensor, ...]:
    return (angles,) if isinstance(angles, Tensor) else angles


def equal(first: Angles, second: Angles) -> bool:
    ours, theirs = parts(first), parts(second)
    return (type(first), len(ours), ours[0].dtype) == (type(second), len(theirs), theirs[0].dtype) and all(
        map(torch.equal, ours, theirs)
    )


def as_table(angles: Angles) -> Tensor:
    """As `Rotary` has it, if each half of the cosines and of the sines repeats the other."""
    return torch.cat([part[:, 0, : part.shape[-1] // 2] for part in parts(angles)], 1)


def switch_length(config: Any) -> int | None:
    """With longrope, the longest sequence that has the short frequencies."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    lengths = (own["original_max_position_embeddings"] for own in kinds if own.get("rope_type") == "longrope")
    return next(lengths, None)
