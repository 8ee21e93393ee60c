"""Keeps packed 16-bit integer instructions from ptxas, which miscompiles them for Hopper.

LLVM packs small indices in pairs, such as a row divided by 3, plus 1. ptxas 12.8 and 12.9 may then drop the
constant (https://github.com/triton-lang/triton/issues/11581). Any kernel can be hit, for some shapes only.
"""

import re
from collections.abc import Callable
from typing import Any

_PACKED = re.compile(r"\b((?:add|min|max)\.[su]16)x2\s+(\S+), (\S+), (\S+);")
_HALVES = (
    r"{ .reg .b32 a, b; .reg .b16 a<2>, b<2>; mov.b32 a, \3; mov.b32 b, \4; mov.b32 {a0, a1}, a; "
    r"mov.b32 {b0, b1}, b; \1 a0, a0, b0; \1 a1, a1, b1; mov.b32 \2, {a0, a1}; }"
)
_CACHE_KEY = "split-16x2"


def split_packed_integers(
    _backend: object = None, stages: dict[str, Callable[[Any, Any], Any]] | None = None, *_: object
) -> tuple[str, str]:
    """A hook for Triton's stages. From 3.7 on, Triton also calls it with nothing, for its caches' keys."""
    if stages is not None:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda source, metadata: _PACKED.sub(_HALVES, make_ptx(source, metadata))
    return _CACHE_KEY, _CACHE_KEY
