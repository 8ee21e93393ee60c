"""A served model together with its fleet. Nothing else in the router belongs to one model."""

from dataclasses import dataclass

from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import Fleet
from kvrelay_router.inputs.sampling import Room
from kvrelay_router.served_model import ServedModel


@dataclass(frozen=True, slots=True)
class ModelBackend:
    model: ServedModel  # its name, tokenizer and defaults
    fleet: Fleet  # its workers, queue and cache index

    def max_model_len(self) -> int | None:
        """None until a worker has been seen."""
        known = self.fleet.limits()
        return known.max_model_len if known else None

    def room(self) -> Room:
        known = self.fleet.limits()
        if known is None:
            raise RequestError(503, f"kvrelay is starting. {self.fleet.problem()}", code="not_ready")
        return Room(known.max_model_len, known.capacity_tokens, known.caches_prefixes)
