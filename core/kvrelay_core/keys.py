"""Content addresses for KV. A key names the model, the tenant and exactly the tokens behind a page."""

from array import array
from collections.abc import Sequence
from hashlib import sha256
from typing import TypeAlias

PageKey: TypeAlias = bytes

KEY_BYTES = 32
# The first byte says which kind of page a key names, and so its size.
_TOKENS, _SNAPSHOT = b"T", b"S"


def root_key(fingerprint: str, salt: str) -> PageKey:
    """The parent of a sequence's first page."""
    return sha256(f"{len(fingerprint)}:{fingerprint}{salt}".encode()).digest()


def page_key(parent: PageKey, token_ids: Sequence[int]) -> PageKey:
    """The key of the page after `parent` that holds `token_ids`, which need not fill it."""
    return _TOKENS + sha256(parent + array("I", token_ids).tobytes()).digest()[1:]


def snapshot_key(last_page: PageKey) -> PageKey:
    """The key of the recurrent state after the last token of `last_page`."""
    return _SNAPSHOT + last_page[1:]


def is_snapshot(key: PageKey) -> bool:
    return key[:1] == _SNAPSHOT
