"""The latest answers of each cache scope, in bounded memory."""

from collections import OrderedDict
from collections.abc import Sequence

from kvrelay_core.suffix.search import END

# In tokens, of at most 4 bytes each. A search reads all that its scope holds.
MAX_SCOPE_TOKENS = 1 << 18
MAX_TOKENS = 1 << 22
_BLOCK_TOKENS = 1 << 14  # adding an answer copies a block, and the oldest is dropped whole
_SCOPE_OVERHEAD_TOKENS = 128


class RecentAnswers:
    """Recent answers as text, by the root of their requests' page keys.

    Accepted drafts show in a stream's timing, as cache hits do, so answers are shared only as far as KV is.
    """

    def __init__(self) -> None:
        self._blocks: OrderedDict[bytes, list[str]] = OrderedDict()  # the scope that last answered is last
        self.num_tokens = 0

    def of(self, scope: bytes) -> Sequence[str]:
        """The newest first."""
        return self._blocks.get(scope, ())

    def add(self, scope: bytes, answer: str) -> None:
        blocks, answer = self._take(scope), answer[: MAX_SCOPE_TOKENS - _BLOCK_TOKENS] + END
        if blocks and len(blocks[0]) < _BLOCK_TOKENS:
            blocks[0] += answer
        else:
            blocks.insert(0, answer)
        while sum(map(len, blocks)) > MAX_SCOPE_TOKENS:
            blocks.pop()
        self._blocks[scope] = blocks
        self.num_tokens += _size(blocks)
        while self.num_tokens > MAX_TOKENS:
            self._take(next(iter(self._blocks)))

    def _take(self, scope: bytes) -> list[str]:
        blocks = self._blocks.pop(scope, [])
        self.num_tokens -= _size(blocks) if blocks else 0
        return blocks


def _size(blocks: Sequence[str]) -> int:
    return _SCOPE_OVERHEAD_TOKENS + sum(map(len, blocks))
