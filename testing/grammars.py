"""A worker's matchers, run in the test's own process."""

import itertools

import numpy as np

from kvrelay_worker.structured_output.matchers import MatcherService

_NUM_MASKS = 4


class RejectedError(Exception):
    pass


class LocalMatchers:
    def __init__(self, folder, vocab_size, hf_overrides=None):
        mask_bytes = -(-vocab_size // 32) * 4
        self._service = MatcherService(folder, hf_overrides or {}, vocab_size, mask_bytes, _NUM_MASKS)
        self._service.shared = bytearray(4096 * _NUM_MASKS * mask_bytes)
        self._masks = np.frombuffer(self._service.shared, np.uint8).reshape(-1, _NUM_MASKS, mask_bytes)
        self._slots = itertools.count()

    def start(self, grammar, emitted=()):
        """Raises RejectedError if the grammar cannot be used, or does not allow `emitted`."""
        if problem := self._service.compile(grammar):
            raise RejectedError(problem)
        slot = next(self._slots) % len(self._masks)
        self._service.advance([], [slot])
        matcher = LocalMatcher(self._service, slot, self._masks[slot])
        matcher.advance(*emitted)
        if matcher.error:
            raise RejectedError(matcher.error)
        return matcher


class LocalMatcher:
    def __init__(self, service, slot, masks):
        self._service, self._slot, self._masks = service, slot, masks

    def advance(self, *token_ids, drafts=()):
        over = self._service.advance([(self._slot, token_ids, drafts)], [])
        self.error = over.get(self._slot)
        self.finished = bool(over) and not self.error

    def allowed(self, num_drafts=0):
        return np.flatnonzero(np.unpackbits(self._masks[num_drafts], bitorder="little")).tolist()


def chain_of_definitions(length):
    """Each refers to the next. llguidance follows them by recursion, and runs out of stack before 1,000."""
    links = {
        f"d{index}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{index + 1}"}}}
        for index in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "object"}}}
