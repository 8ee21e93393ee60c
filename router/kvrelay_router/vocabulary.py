"""The text or bytes of each token, so that detokenising is one look-up a token."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvrelay_core.tiktoken_file import byte_level_alphabet

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


def decoder_steps(backend: Any) -> set[str]:
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    return {step.get("type") for step in decoder.get("decoders", [decoder])}


class Spellings(dict[int, str | bytes]):
    """A token's text, or its bytes if they are not whole characters. Filled as tokens are met."""

    def __init__(self, token_bytes: Callable[[int], bytes], hidden: frozenset[int]) -> None:
        super().__init__(dict.fromkeys(hidden, ""))
        self._token_bytes = token_bytes

    def __missing__(self, token_id: int) -> str | bytes:
        spelling: str | bytes
        data = self._token_bytes(token_id)
        try:
            spelling = data.decode()
        except UnicodeDecodeError:
            spelling = data
        self[token_id] = spelling
        return spelling


class Vocabulary:
    """A tokenizer's added and special tokens, and the bytes of any token."""

    def __init__(self, backend: Any) -> None:
        """`backend` is a tokenizers.Tokenizer."""
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._added_text: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.added_ids = {text: token_id for token_id, text in self._added_text.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        steps = decoder_steps(backend)
        self._alphabet = byte_level_alphabet() if "ByteLevel" in steps else None
        self._has_byte_fallback = "ByteFallback" in steps
        # SentencePiece puts a space before a text's first word, and takes it off again when decoding.
        self.drops_leading_space = self._alphabet is None and self._join(["▁a"]) == "a"
        self._spellings: dict[frozenset[int], Spellings] = {}

    def spellings(self, hidden: frozenset[int] = frozenset()) -> Spellings:
        """The table in which the `hidden` tokens have no text."""
        if hidden not in self._spellings:
            self._spellings[hidden] = Spellings(self.token_bytes, hidden)
        return self._spellings[hidden]

    def token_bytes(self, token_id: int) -> bytes:
        # Gemma has added tokens for runs of spaces, which it spells as SentencePiece does.
        if (added := self._added_text.get(token_id)) and (added.strip("▁") or self._alphabet is not None):
            return added.encode()
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:  # many models have more embedding rows than tokens
            return b""
        if self._alphabet is not None:
            if all(character in self._alphabet for character in token):
                return bytes(self._alphabet[character] for character in token)
            return token.encode()
        if self._has_byte_fallback and (match := _BYTE_FALLBACK.fullmatch(token)):
            return bytes.fromhex(match[1])
        # After another token, so that the decoder does not treat it as the start of a text.
        return self._join(["a", token]).removeprefix("a").encode()

    def _join(self, tokens: list[str]) -> str:
        decoder = self._backend.decoder
        return decoder.decode(tokens) if decoder else " ".join(tokens)
