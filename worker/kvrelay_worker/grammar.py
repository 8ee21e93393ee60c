"""Structured output: which tokens may come next. A grammar's state is rebuilt from the emitted tokens."""

import asyncio
import functools
import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED_GRAMMARS = 64
_COMPILE_THREADS = 2  # so that one slow grammar does not hold up the cached ones
_MAX_MASK_THREADS = 8
_REPLAY_CHUNK_TOKENS = 256  # llguidance keeps the GIL while it consumes tokens
_MAX_ERROR_CHARS = 300


class GrammarError(Exception):
    """A sequence cannot follow its grammar. The message is for the client."""


class Matcher:
    """One sequence's place in its grammar. Do not advance it while its mask is being computed."""

    def __init__(self, start: "LLMatcher", emitted: Sequence[int]) -> None:
        self._start = start
        self._emitted = list(emitted)
        self._num_assumed = 0
        self._can_assume = True
        self.finished = False  # nothing but an end token could follow
        self.error: str | None = None  # once set, the sequence must fail
        self._rebuild()

    def advance(self, token_id: int) -> None:
        self._emitted.append(token_id)
        self._replay((token_id,))

    def _assume(self, token_id: int) -> bool:
        """Take an allowed token until `_roll_back`. Returns whether another can follow it."""
        if not self._can_assume:
            return False
        self._num_assumed += 1
        self._replay((token_id,))
        return self.error is None and not self.finished

    def _roll_back(self) -> None:
        count, self._num_assumed = self._num_assumed, 0
        if count and self._parser.rollback(count):
            self.finished = False
        elif count:  # a parser never leaves an error, and some grammars cannot be rolled back
            self._can_assume = False
            self._rebuild()

    def _rebuild(self) -> None:
        self._parser, self.error = self._start.deep_copy(), None
        self._replay(self._emitted)

    def _replay(self, token_ids: Sequence[int]) -> None:
        for start in range(0, len(token_ids), _REPLAY_CHUNK_TOKENS):
            self._parser.consume_tokens(list(token_ids[start : start + _REPLAY_CHUNK_TOKENS]))
        self._note_error()
        self.finished = self.error is None and self._parser.is_stopped()

    def _note_error(self) -> None:
        if self._parser.is_error():
            self.error = f"The output cannot follow its grammar: {_cause(self._parser)}"


class Grammars:
    """Costs nothing until the first grammar, which loads llguidance and the tokenizer."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_COMPILE_THREADS, thread_name_prefix="grammar")
        self._loading = threading.Lock()
        self._compiler: _Compiler | None = None

    async def compile(self, grammar: str, emitted: Sequence[int]) -> Matcher:
        """A matcher that has consumed `emitted`. Raises GrammarError."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._compile, grammar, list(emitted))

    def masks(self, matchers: Sequence[Matcher]) -> NDArray[np.int32]:
        """[len(matchers), ceil(vocab_size / 32)]: bit t % 32 of word t // 32 is set if token t is allowed.

        Any thread may call this. A matcher that fails gets its `error` set, and allows only end tokens.
        """
        masks = np.zeros((len(matchers), _num_words(self._vocab_size)), np.int32)
        if matchers:
            assert self._compiler is not None
            # The model's vocabulary and the tokenizer's often differ in size.
            known = self._compiler.masks([matcher._parser for matcher in matchers])[:, : masks.shape[1]]
            masks[:, : known.shape[1]] = known
        for matcher in matchers:
            matcher._note_error()
        return masks

    def masks_along(
        self, matchers: Sequence[Matcher], drafts: Sequence[Sequence[int]], width: int
    ) -> NDArray[np.int32]:
        """[len(matchers), width, words]: each one's mask now, and then after each of its drafts.

        Nothing is allowed after a draft that is itself not allowed, or that ends the output.
        """
        masks = np.zeros((len(matchers), width, _num_words(self._vocab_size)), np.int32)
        masks[:, 0] = self.masks(matchers)

        def follows(index: int, depth: int) -> bool:
            assert self._compiler is not None
            if depth >= len(drafts[index]) or (draft := drafts[index][depth]) in self._compiler.end_ids:
                return False
            return bool(masks[index, depth, draft // 32] >> draft % 32 & 1) and matchers[index]._assume(draft)

        going = [index for index, matcher in enumerate(matchers) if matcher.error is None]
        for depth in range(1, width):
            going = [index for index in going if follows(index, depth - 1)]
            masks[going, depth] = self.masks([matchers[index] for index in going])
            masks[[index for index in going if matchers[index].error is not None], depth] = 0
        for matcher in matchers:
            matcher._roll_back()
        return masks

    def _compile(self, grammar: str, emitted: Sequence[int]) -> Matcher:
        with self._loading:
            if self._compiler is None:
                try:
                    self._compiler = _Compiler(self._folder, self._vocab_size)
                except (ImportError, OSError, ValueError) as error:
                    raise GrammarError(f"This model cannot give structured output: {error}") from error
        start = self._compiler.start_of(grammar)
        if start.is_error():
            raise GrammarError(
                f"The grammar cannot be used: {_cause(start)}. Simplify or correct the schema."
            )
        matcher = Matcher(start, emitted)
        if matcher.error is not None:
            raise GrammarError(matcher.error)
        return matcher


class _Compiler:
    """llguidance, set up for one model's tokens."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        import llguidance

        definition = _read_tokenizer(folder)
        token_ids = _token_ids_by_text(definition)
        size = min(vocab_size, max(token_ids.values()) + 1)
        end_ids = sorted(token_id for token_id in _end_token_ids(folder, token_ids) if 0 <= token_id < size)
        if not end_ids:
            raise ValueError("neither its configs nor its tokenizer name an end token")
        self.end_ids = frozenset(end_ids)
        self._tokenizer = llguidance.LLTokenizer(json.dumps(definition), eos_token=end_ids)
        # llguidance also allows these wherever the grammar allows their text, which would cut the output.
        self._plain_end_ids = [t for t in end_ids if not self._tokenizer.is_special_token(t)]
        self._executor = llguidance.LLExecutor(min(_MAX_MASK_THREADS, max(1, (os.cpu_count() or 1) // 2)))
        self.start_of = functools.lru_cache(_CACHED_GRAMMARS)(self._start_of)

    def _start_of(self, grammar: str) -> "LLMatcher":
        import llguidance

        # The default limits bound the work of compiling and of each mask.
        limits = llguidance.LLParserLimits(verbose_errors=False)
        parser = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        parser.compute_bitmask()  # a grammar that nothing satisfies fails only here
        return parser

    def masks(self, parsers: list["LLMatcher"]) -> NDArray[np.int32]:
        from llguidance.numpy import fill_next_token_bitmask_par

        masks = np.empty((len(parsers), _num_words(self._tokenizer.vocab_size)), np.int32)
        fill_next_token_bitmask_par(self._executor, [(p, index) for index, p in enumerate(parsers)], masks)
        for token_id in self._plain_end_ids:
            unfinished = [not (parser.is_accepting() or parser.is_error()) for parser in parsers]
            masks.view(np.uint32)[unfinished, token_id // 32] &= ~np.uint32(1 << token_id % 32)
        return masks


def _read_tokenizer(folder: Path) -> dict[str, Any]:
    definition = _read_json(folder / "tokenizer.json")
    if not definition:
        from transformers import AutoTokenizer  # takes seconds to import, but converts the older formats

        converted = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, mistral_format=False
        )
        definition = json.loads(converted.backend_tokenizer.to_str())
    return definition | {"truncation": None, "padding": None}


def _token_ids_by_text(tokenizer: dict[str, Any]) -> dict[str, int]:
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, list):  # a unigram model: (text, score) pairs
        vocab = {text: token_id for token_id, (text, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}


def _end_token_ids(folder: Path, token_ids: dict[str, int]) -> set[int]:
    found: set[int] = set()
    config = _read_json(folder / "config.json")
    for source in (config, config.get("text_config") or {}, _read_json(folder / "generation_config.json")):
        named = source.get("eos_token_id")
        found.update([named] if isinstance(named, int) else named or ())
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = _read_json(folder / name).get("eos_token")
        text = token["content"] if isinstance(token, dict) else token
        if text in token_ids:
            return found | {token_ids[text]}
    return found


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _cause(parser: "LLMatcher") -> str:
    cause = parser.get_error().partition("\n")[0][:_MAX_ERROR_CHARS]
    return "no text satisfies it" if cause.startswith("NoExtension") else cause


def _num_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)
