"""Logprobs in the three shapes that clients expect."""

from collections.abc import Sequence

from kvrelay_core.request import TokenLogprobs
from kvrelay_router.api import shapes
from kvrelay_router.generation import Generation
from kvrelay_router.outputs.vocabulary import Vocabulary

Scored = Sequence[TokenLogprobs | None]


def token_name(token_id: int, vocabulary: Vocabulary) -> str:
    """A part of a character is spelled as OpenAI does, so that two such tokens have different names."""
    spelling = vocabulary.spellings()[token_id]
    if isinstance(spelling, bytes):
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
    return spelling


def chat_logprobs(token_ids: Sequence[int], scored: Scored, vocabulary: Vocabulary) -> shapes.ChatLogprobs:
    def fields(token_id: int, logprob: float) -> tuple[str, float, list[int]]:
        spelling = vocabulary.spellings()[token_id]
        data = spelling if isinstance(spelling, bytes) else spelling.encode()
        return token_name(token_id, vocabulary), logprob, list(data)

    return shapes.ChatLogprobs(
        [
            shapes.ChatLogprob(
                *fields(token_id, entry.logprob), [shapes.TopLogprob(*fields(*top)) for top in _top(entry)]
            )
            for token_id, entry in zip(token_ids, scored, strict=True)
            if entry is not None
        ]
    )


def completion_logprobs(
    token_ids: Sequence[int], scored: Scored, offsets: list[int], num_top: int, vocabulary: Vocabulary
) -> shapes.CompletionLogprobs:
    def alternatives(token_id: int, entry: TokenLogprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for top_id, logprob in (*_top(entry)[:num_top], (token_id, entry.logprob)):
            named.setdefault(token_name(top_id, vocabulary), logprob)
        return named

    return shapes.CompletionLogprobs(
        [token_name(token_id, vocabulary) for token_id in token_ids],
        [entry.logprob if entry else None for entry in scored],
        [
            alternatives(token_id, entry) if entry else None
            for token_id, entry in zip(token_ids, scored, strict=True)
        ],
        offsets,
    )


def prompt_logprobs(generation: Generation, num_top: int, vocabulary: Vocabulary) -> shapes.PromptLogprobs:
    """vLLM's shape: for each position, the token and its alternatives by id."""
    positions: shapes.PromptLogprobs = [None]
    for token_id, entry in zip(generation.request.prompt_ids[1:], generation.prompt_logprobs, strict=True):
        ranks = {top_id: rank for rank, top_id in enumerate(entry.top_token_ids, 1)}
        positions.append(
            {
                str(top_id): shapes.RankedLogprob(logprob, ranks.get(top_id), token_name(top_id, vocabulary))
                for top_id, logprob in ((token_id, entry.logprob), *_top(entry)[:num_top])
            }
        )
    return positions


def _top(entry: TokenLogprobs) -> list[tuple[int, float]]:
    return list(zip(entry.top_token_ids, entry.top_logprobs, strict=True))
