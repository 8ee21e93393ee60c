"""Token ids to text, a token at a time."""

import codecs

from kvrelay_router.vocabulary import Spellings


class Detokenizer:
    """Holds back an incomplete character. Bytes that can never make one become U+FFFD."""

    __slots__ = ("_drop_space", "_incomplete", "_spellings")

    def __init__(self, spellings: Spellings, *, drop_leading_space: bool = False) -> None:
        self._spellings = spellings
        self._incomplete = b""
        self._drop_space = drop_leading_space

    def push(self, token_id: int) -> str:
        text = self._spellings[token_id]
        if self._incomplete or not isinstance(text, str):
            data = self._incomplete + (text.encode() if isinstance(text, str) else text)
            text, num_used = codecs.utf_8_decode(data, "replace", False)
            self._incomplete = data[num_used:]
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        data, self._incomplete = self._incomplete, b""
        return data.decode(errors="replace")
