"""Plays conversations against an endpoint."""

import asyncio
import time
from collections.abc import Callable, Sequence

from kvrelay_cli.commands.bench.endpoint import Endpoint
from kvrelay_cli.commands.bench.loads import Conversation
from kvrelay_cli.commands.bench.results import Sample


async def play(
    endpoint: Endpoint,
    conversations: Sequence[Conversation],
    concurrency: int,
    max_context: int | None,
    record: Callable[[Sample, int], None],
) -> None:
    """`record` gets each sample, and the number of turns that it settles."""
    origin = time.perf_counter()
    slots = asyncio.Semaphore(concurrency)

    async def converse(conversation: Conversation) -> None:
        # From when it was due, not when it was sent: a wait for a slot is latency that a user would see.
        due = None if conversation.due_s is None else origin + conversation.due_s
        history: list[str] = []
        turns = conversation.turns
        for index, turn in enumerate(turns):
            history.append("".join(piece.text() for piece in turn.pieces))
            sample, reply = await endpoint.send(
                history, turn.output_tokens, due or time.perf_counter(), origin
            )
            history.append(reply)
            due = None
            # By the server's own count, since a reply may be longer when it is tokenised again.
            next_length = (sample.input_tokens or 0) + sample.output_tokens + turns[-1].growth_tokens
            is_over = sample.error is not None or (max_context is not None and next_length > max_context)
            record(sample, len(turns) - index if is_over else 1)
            if is_over:
                break
        slots.release()

    async with asyncio.TaskGroup() as tasks:
        for conversation in conversations:
            if conversation.due_s is not None:
                await asyncio.sleep(origin + conversation.due_s - time.perf_counter())
            await slots.acquire()
            tasks.create_task(converse(conversation))
