"""The helper process that runs one grammar: a matcher for each sequence, and its masks in shared memory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from kvrelay_core.grammar import compile_grammar, matcher_problem, warm_up
from kvrelay_core.model_files import flatten_text_config
from kvrelay_core.tiktoken_file import has_only_tiktoken, read_tiktoken
from kvrelay_rpc.helpers.child import HelperService

# llguidance allows all the tokens of a slice at once, if the grammar allows its pattern. With its own slices,
# a string within ten characters of its maxLength has to walk the whole vocabulary.
_STRING_LENGTHS = ("1", "2", "3", "4", "5", "6", "7", "8", "10", "13", "16", "30", "")
_SLICES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in _STRING_LENGTHS)]


@dataclass(slots=True)
class _Matcher:
    parser: LLMatcher
    emitted: list[int]
    can_roll_back: bool = True


class MatcherService(HelperService):
    """Advances one grammar's matchers, and writes their masks to shared memory.

    Each slot there has `num_masks` masks: the next token's, then one after each draft.
    In a mask, bit t % 8 of byte t // 8 is set if token t is allowed.
    """

    def __init__(
        self,
        folder: Path,
        hf_overrides: Mapping[str, Any],
        vocab_size: int,
        mask_bytes: int,
        num_masks: int,
        tokenizer_folder: Path | None = None,
    ) -> None:
        tokenizer_folder = tokenizer_folder or folder
        self._mask_bytes, self._num_masks = mask_bytes, num_masks
        self._matchers: dict[int, _Matcher] = {}
        self._num_written: dict[int, int] = {}  # by slot: its later masks allow nothing
        self._problem: str | None = None
        try:
            definition = _read_tokenizer(tokenizer_folder)
            token_ids = _token_ids_by_text(definition)
            size = min(vocab_size, max(token_ids.values()) + 1)
            self._end_ids = {
                t for t in _end_token_ids(folder, tokenizer_folder, hf_overrides, token_ids) if 0 <= t < size
            }
            if not self._end_ids:
                raise ValueError("neither its configs nor its tokenizer name an end token")
            self._tokenizer = LLTokenizer(
                json.dumps(definition), eos_token=sorted(self._end_ids), slices=_SLICES
            )
        except (ImportError, OSError, ValueError) as error:
            self._problem = f"This model cannot give structured output: {error}"
            return
        # llguidance also allows these wherever the grammar allows their text, which would cut the output.
        self._plain_end_ids = [t for t in self._end_ids if not self._tokenizer.is_special_token(t)]
        warm_up(self._tokenizer)

    def set_up_process(self) -> None:
        if not self._problem:
            warm_up(self._tokenizer)

    def compile(self, grammar: str) -> str | None:
        """Returns why the grammar cannot be used, if it cannot."""
        if self._problem:
            return self._problem
        self._start = compile_grammar(self._tokenizer, grammar)
        problem = matcher_problem(self._start)
        return problem and f"The grammar cannot be used: {problem}. Simplify or correct the schema."

    def advance(
        self, updates: Sequence[tuple[int, Sequence[int], Sequence[int]]], vacated: Sequence[int]
    ) -> dict[int, str | None]:
        """Empty the `vacated` slots. Then for each (slot, tokens, drafts), take the tokens and write masks.

        An empty slot starts at the beginning of the grammar. Returns the slots whose output is over, with
        None if it is complete and otherwise the reason why it cannot go on.
        """
        for slot in vacated:
            self._matchers.pop(slot, None)
        over: dict[int, str | None] = {}
        for slot, token_ids, drafts in updates:
            if slot not in self._matchers:
                self._matchers[slot] = _Matcher(self._start.deep_copy(), [])
            matcher = self._matchers[slot]
            parser = matcher.parser
            matcher.emitted += token_ids
            if token_ids:
                parser.consume_tokens(list(token_ids))
            is_complete = parser.is_stopped()
            mask = self._write_mask(parser, slot, 0)
            if problem := matcher_problem(parser):
                over[slot] = f"The output cannot follow its grammar: {problem}. Simplify or correct it."
            elif is_complete:
                over[slot] = None
            if drafts or slot in self._num_written:
                self._follow_drafts(matcher, slot, mask, () if slot in over else drafts)
        return over

    def _follow_drafts(self, matcher: _Matcher, slot: int, mask: bytes, drafts: Sequence[int]) -> None:
        """Nothing is allowed after a draft that is itself not allowed, or that ends the output."""
        parser, num_taken, num_written = matcher.parser, 0, 1
        for draft in drafts[: self._num_masks - 1] if matcher.can_roll_back else ():
            if draft in self._end_ids or not mask[draft // 8] >> draft % 8 & 1:
                break
            num_taken += 1
            if not parser.consume_token(draft) or parser.is_stopped():
                break
            mask = self._write_mask(parser, slot, num_written)
            if parser.is_error():
                break
            num_written += 1
        num_stale = max(self._num_written.pop(slot, 1), min(num_taken + 1, self._num_masks)) - num_written
        start, size = self._offset(slot, num_written), num_stale * self._mask_bytes
        self.shared[start : start + size] = bytes(size)
        if num_written > 1:
            self._num_written[slot] = num_written
        if num_taken and not parser.rollback(num_taken):
            # A parser never leaves an error, and some grammars cannot be rolled back.
            matcher.can_roll_back, matcher.parser = False, self._start.deep_copy()
            matcher.parser.consume_tokens(matcher.emitted)

    def _write_mask(self, parser: LLMatcher, slot: int, index: int) -> bytes:
        # The model's vocabulary and the tokenizer's often differ in size.
        mask = parser.compute_bitmask()[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
        start = self._offset(slot, index)
        self.shared[start : start + self._mask_bytes] = mask
        if self._plain_end_ids and not (parser.is_accepting() or parser.is_error()):
            for token_id in self._plain_end_ids:
                self.shared[start + token_id // 8] &= ~(1 << token_id % 8)
        return mask

    def _offset(self, slot: int, index: int) -> int:
        return (slot * self._num_masks + index) * self._mask_bytes


def _read_tokenizer(folder: Path) -> dict[str, Any]:
    definition = read_tiktoken(folder) if has_only_tiktoken(folder) else _read_json(folder / "tokenizer.json")
    if not definition:
        from transformers import AutoTokenizer  # takes seconds to import, but converts the older formats

        converted = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, mistral_format=False
        )
        definition = json.loads(converted.backend_tokenizer.to_str())
    if definition["model"].get("byte_fallback"):
        # Gemma lists HTML's tags among its added tokens, which llguidance would never allow in a text.
        vocab, added = definition["model"]["vocab"], definition["added_tokens"]
        definition["added_tokens"] = [t for t in added if t["special"] or t["content"] not in vocab]
    return definition | {"truncation": None, "padding": None}


def _token_ids_by_text(tokenizer: dict[str, Any]) -> dict[str, int]:
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, list):  # a unigram model: (text, score) pairs
        vocab = {text: token_id for token_id, (text, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}


def _end_token_ids(
    folder: Path, tokenizer_folder: Path, hf_overrides: Mapping[str, Any], token_ids: dict[str, int]
) -> set[int]:
    """The tokens at which a router ends a sequence."""

    def named_in(source: Mapping[str, Any]) -> set[int]:
        named = source.get("eos_token_id")
        return {named} if isinstance(named, int) else set(named or ())

    if overridden := named_in(flatten_text_config(hf_overrides)):
        return overridden
    config, generation = _read_json(folder / "config.json"), _read_json(folder / "generation_config.json")
    found = named_in(config) | named_in(flatten_text_config(config)) | named_in(generation)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = _read_json(tokenizer_folder / name).get("eos_token")
        text = token["content"] if isinstance(token, dict) else token
        if text in token_ids:
            return found | {token_ids[text]}
    return found


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
