"""A prompt: everything besides the model that a sequence's KV depends on."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """The placeholder tokens that stand for one image."""

    digest: bytes  # SHA-256 of the image
    position: int
    num_tokens: int


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: Sequence[int]
    cache_salt: str = ""  # prompts share pages only if their salts are equal
    adapter: bytes = b""  # SHA-256 of a LoRA adapter's content; empty for the base model
    images: tuple[ImageSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.token_ids)
