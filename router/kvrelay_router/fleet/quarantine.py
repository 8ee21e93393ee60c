"""Remembers the requests that broke workers, so that sending one again breaks no more."""

import math
from array import array
from collections.abc import Hashable
from dataclasses import replace
from hashlib import sha256

from kvrelay_router.errors import RequestError
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.request import RequestState

QUARANTINE_S = 600.0


class Quarantine:
    """The requests that are refused for now. Each entry took several workers' deaths, so there are few."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: dict[Hashable, tuple[float, int]] = {}  # its end, and the tokens emitted safely

    def add(self, request: RequestState, num_emitted: int) -> None:
        self._entries[_identity(request)] = self._clock.now_s() + QUARANTINE_S, num_emitted

    def check(self, request: RequestState) -> None:
        """Raises a 422 if it is like one that broke workers, and long enough to get as far."""
        now_s = self._clock.now_s()
        self._entries = {key: entry for key, entry in self._entries.items() if entry[0] > now_s}
        if self._entries and (entry := self._entries.get(_identity(request))):
            end_s, num_emitted = entry
            if request.params.max_tokens > num_emitted:
                message = (
                    "Workers failed again and again while they ran a request with this prompt and these "
                    f"parameters, so it is refused for another {math.ceil(end_s - now_s)} s. "
                    "The workers' logs have the cause."
                )
                raise RequestError(422, message, code="request_breaks_workers")


def _identity(request: RequestState) -> Hashable:
    """A request's key in the quarantine. It omits the seed, which by default differs each time."""
    params = replace(request.params, seed=0, max_tokens=1)
    return sha256(array("I", request.prompt_ids)).digest(), replace(request.prompt, token_ids=()), params
