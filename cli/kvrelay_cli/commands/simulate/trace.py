"""A trace's requests as token ids, and the most that a cache could save on them."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_cli.commands.bench.loads import Conversation
from kvrelay_cli.commands.simulate.device import OUTPUT_TOKEN
from kvrelay_cli.commands.simulate.scenario import PAGE_SIZE


@dataclass(frozen=True, slots=True)
class Arrival:
    due_s: float
    pages: tuple[int, ...]  # equal numbers are equal text
    prompt_tokens: int
    output_tokens: int

    def prompt_ids(self) -> list[int]:
        token_ids: list[int] = []
        for page in self.pages:
            token_ids += [page] * PAGE_SIZE
        del token_ids[self.prompt_tokens :]
        return token_ids


def arrivals_of(conversations: Sequence[Conversation]) -> list[Arrival]:
    numbers: dict[str, int] = {}
    return [
        Arrival(
            conversation.due_s or 0.0,
            tuple(numbers.setdefault(piece.key, OUTPUT_TOKEN + 1 + len(numbers)) for piece in turn.pieces),
            sum(piece.num_tokens for piece in turn.pieces),
            turn.output_tokens,
        )
        for conversation in conversations
        for turn in conversation.turns
    ]


def pooled_hit_rate(arrivals: Sequence[Arrival], capacity_tokens: int) -> float:
    """The hit rate of one LRU cache that holds only prompts, and has each as soon as it arrives."""
    cache: OrderedDict[int, None] = OrderedDict()
    num_hit = 0
    for arrival in arrivals:
        num_found = next((n for n, page in enumerate(arrival.pages) if page not in cache), len(arrival.pages))
        num_hit += min(num_found * PAGE_SIZE, arrival.prompt_tokens)
        for page in reversed(arrival.pages):
            cache[page] = None
            cache.move_to_end(page)
        while len(cache) > capacity_tokens // PAGE_SIZE:
            cache.popitem(last=False)
    return num_hit / sum(arrival.prompt_tokens for arrival in arrivals)
