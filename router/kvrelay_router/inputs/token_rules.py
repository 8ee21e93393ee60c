"""From allowed_token_ids, bad_words and thinking_token_budget to the rules that workers follow."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvrelay_core.request import ThinkingBudget
from kvrelay_router import limits
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import GenerationBody
from kvrelay_router.inputs.sampling import check_token_ids
from kvrelay_router.outputs.answer_parser import Reasoning, ThinkTags
from kvrelay_router.served_model import ServedModel
from kvrelay_router.tokenizer import Tokenizer


class Bans(NamedTuple):
    """The fields of SamplingParams with these names."""

    token_mask: bytes = b""
    bad_words: tuple[tuple[int, ...], ...] = ()


def bans_of(body: GenerationBody, model: ServedModel) -> Bans:
    if body.allowed_token_ids is None and not body.bad_words:
        return Bans()
    check_token_ids(body.allowed_token_ids or (), model, "allowed_token_ids")
    allowed = np.full(model.vocab_size, body.allowed_token_ids is None)
    allowed[body.allowed_token_ids or []] = True
    words = _tokenized(body.bad_words or (), model)
    allowed[[word[0] for word in words if len(word) == 1]] = False
    if not allowed.any():
        raise RequestError(400, "bad_words bans every allowed token. Allow more tokens.", param="bad_words")
    token_mask = b"" if allowed.all() else np.packbits(allowed, bitorder="little").tobytes()
    return Bans(token_mask, tuple(word for word in words if len(word) > 1))


def _tokenized(words: Sequence[str], model: ServedModel) -> list[tuple[int, ...]]:
    """Each word's tokens at the start of a text, and after a space."""
    texts = {space + (word.lstrip() or word) for word in words for space in ("", " ")}
    found = {tuple(model.tokenizer.encode(text, add_special_tokens=False)) for text in texts}
    if (total := sum(map(len, found))) > limits.MAX_BAD_WORD_TOKENS:
        message = (
            f"bad_words makes {total} tokens, and the limit is {limits.MAX_BAD_WORD_TOKENS}. Give fewer."
        )
        raise RequestError(400, message, param="bad_words")
    return sorted(word for word in found if word and max(word) < model.vocab_size)


def completion_budget(
    body: GenerationBody, model: ServedModel, prompt_ids: Sequence[int]
) -> ThinkingBudget | None:
    """For a prompt that its client has rendered."""
    if body.thinking_token_budget is None:
        return None
    tags = model.think_tags or ThinkTags.of(model.tokenizer.chat_template(with_tools=False) or "")
    text = model.tokenizer.decode(prompt_ids)
    reasoning = Reasoning.OPEN if text.rfind(tags.start) > text.rfind(tags.end) else Reasoning.POSSIBLE
    return thinking_budget(body, model, prompt_ids, reasoning, tags)


def thinking_budget(
    body: GenerationBody, model: ServedModel, prompt_ids: Sequence[int], reasoning: Reasoning, tags: ThinkTags
) -> ThinkingBudget | None:
    """None if there is no reasoning to cut short. Reasoning that the prompt already holds counts."""
    budget = body.thinking_token_budget
    if budget is None or budget < 0 or reasoning is Reasoning.NONE:
        return None
    start_tag, end_tag = (tag.encode() for tag in tags)
    if reasoning is Reasoning.OPEN:
        budget, start_tag = max(budget - _num_tokens_after(start_tag, prompt_ids, model.tokenizer), 0), b""
    end_token_ids = tuple(model.tokenizer.encode(tags.end, add_special_tokens=False))
    check_token_ids(end_token_ids, model, "thinking_token_budget")
    return ThinkingBudget(
        min(budget, 2**31), start_tag, end_tag, end_token_ids, _tag_spellings(model.tokenizer, tags)
    )


def _num_tokens_after(tag: bytes, token_ids: Sequence[int], tokenizer: Tokenizer) -> int:
    """Counts those that follow the tag's last occurrence."""
    spellings: list[bytes] = []  # from the last token backwards
    window = b""
    for token_id in reversed(token_ids):
        spellings.append(tokenizer.vocabulary.token_bytes(token_id))
        if tag in (window := spellings[-1] + window[: len(tag)]):
            num_bytes = len(b"".join(reversed(spellings)).rpartition(tag)[2])
            return sum(total <= num_bytes for total in itertools.accumulate(map(len, spellings)))
    return 0


@functools.cache
def _tag_spellings(tokenizer: Tokenizer, tags: ThinkTags) -> tuple[tuple[int, bytes], ...]:
    """The tokens that are blank or can overlap a tag, with which a worker reads tags as the parser does."""
    whole = [tag.encode() for tag in tags]
    heads = tuple(tag[:cut] for tag in whole for cut in range(1, len(tag)))
    tails = tuple(tag[cut:] for tag in whole for cut in range(1, len(tag)))
    spellings = map(tokenizer.vocabulary.token_bytes, range(tokenizer.backend.get_vocab_size()))
    return tuple(
        (token_id, text)
        for token_id, text in enumerate(spellings)
        if text.isspace()
        or text.endswith(heads)
        or text.startswith(tails)
        or any(text in tag or tag in text for tag in whole)
    )
