"""The requests in flight, from their admission to their end."""

import itertools
from collections.abc import Iterator

from kvrelay_router.errors import RequestError
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.fleet.commands import Commands
from kvrelay_router.fleet.dispatcher import Dispatcher
from kvrelay_router.fleet.overload import Overload
from kvrelay_router.fleet.state import Choice, Request
from kvrelay_router.fleet.worker import Worker
from kvrelay_router.request import FinishReason, Generation


class Requests:
    def __init__(self, commands: Commands, dispatcher: Dispatcher, clock: Clock) -> None:
        self.overload = Overload(clock)
        self._clock = clock
        self.by_generation: dict[Generation, Request] = {}
        self._commands = commands
        self._dispatcher = dispatcher
        self._serials = itertools.count()

    def choices(self) -> Iterator[Choice]:
        for request in self.by_generation.values():
            yield from request.choices.values()

    def admit(self, generation: Generation) -> None:
        asked = generation.request
        request = Request(
            generation, self._clock.wall_ns(), len(asked.prompt_ids), frozenset(asked.params.stop_token_ids)
        )
        for index, log in enumerate(generation.choices):
            rank = (asked.priority, request.admitted_ns, next(self._serials))
            choice = Choice(request, index, log, rank, asked.cache_salt)
            # A resuming client may have had the last token, but not the news that it was the last.
            log.finish_reason = log.finish_reason or choice.finish_reason()
            if log.finish_reason is None:
                request.choices[index] = choice
                if generation.trace is not None:
                    generation.trace.begin("queue", choice, choice=index)
        if request.choices:
            self.by_generation[generation] = request
            self._dispatcher.unstarted.add(request)
            self.overload.add(request)
            first, *request.held_back = request.choices.values()
            self._dispatcher.place(first)
        if len(request.choices) < len(generation.choices):
            generation.on_update()

    def prompt_was_computed(self, request: Request, worker: Worker) -> None:
        """Let the other choices go, now that they can share the prompt's KV."""
        request.prompt_holder = worker
        siblings, request.held_back = request.held_back, []
        for choice in siblings:
            choice.holders[worker.boot_id] = request.num_prompt_tokens
            self._dispatcher.place(choice)

    def finish(self, choice: Choice, reason: FinishReason) -> None:
        choice.log.finish_reason = reason
        self.close(choice)

    def close(self, choice: Choice) -> None:
        """Stop all work on a choice."""
        request = choice.request
        self._dispatcher.remove(choice)
        self._commands.withdraw(choice)
        self._commands.release(choice)
        del request.choices[choice.index]
        if choice in request.held_back:
            request.held_back.remove(choice)
        elif request.held_back:
            self._dispatcher.place(request.held_back.pop(0))
        if not request.choices:
            del self.by_generation[request.generation]
            self._dispatcher.unstarted.discard(request)
            self.overload.discard(request)
        self._dispatcher.wake()

    def cancel(self, request: Request) -> None:
        request.held_back.clear()
        for choice in list(request.choices.values()):
            self.close(choice)

    def fail(self, request: Request, error: RequestError) -> None:
        if request.choices:
            self.cancel(request)
            request.generation.error = error
            request.generation.on_update()
