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


def scoped_salt(cache_salt: str, scope: str = "") -> str:
    """With a scope, pages are shared only within it."""
    return f"{len(scope)}:{scope}{cache_salt}"


def page_key(parent: PageKey, token_ids: Sequence[int]) -> PageKey:
    """The key of the page after `parent` that holds `token_ids`, which need not fill it."""
    return _TOKENS + sha256(parent + array("I", token_ids).tobytes()).digest()[1:]


def snapshot_key(last_page: PageKey) -> PageKey:
    """The key of the recurrent state after the last token of `last_page`."""
    return _SNAPSHOT + last_page[1:]


def is_snapshot(key: PageKey) -> bool:
    return key[:1] == _SNAPSHOT


def tag_of(key: PageKey) -> int:
    """A short name for routing by. A collision would misplace a request, and never give it the wrong KV."""
    return int.from_bytes(key[1:9])


class KeyChain:
    """The page keys of a list of tokens that only ever grows.

    With a `lookahead`, each key also covers that many of the tokens after its page.
    """

    def __init__(self, root: PageKey, token_ids: Sequence[int], page_size: int, lookahead: int = 0) -> None:
        self.lookahead = lookahead
        self._token_ids = token_ids
        self._page_size = page_size
        self._chain = [root]  # then the keys of the full pages hashed so far

    def last(self, num_tokens: int) -> PageKey:
        """The key of the page that ends the first `num_tokens` tokens, be it full or partial."""
        chain, size, ahead = self._chain, self._page_size, self.lookahead
        assert 0 < num_tokens <= len(self._token_ids) - ahead
        num_full, rest = divmod(num_tokens, size)
        for index in range(len(chain) - 1, num_full):
            chain.append(page_key(chain[index], self._token_ids[index * size : (index + 1) * size + ahead]))
        if rest:
            return page_key(chain[num_full], self._token_ids[num_tokens - rest : num_tokens + ahead])
        return chain[num_full]

    def covering(self, num_tokens: int) -> list[PageKey]:
        """The keys of all the pages of the first `num_tokens` tokens."""
        if num_tokens == 0:
            return []
        last = self.last(num_tokens)
        return [*self._chain[1 : pages_for(num_tokens, self._page_size)], last]


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)
