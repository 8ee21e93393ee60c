"""Which workers there are, and which of them may take a given sequence."""

import logging
from dataclasses import dataclass

from kvrelay_router.fleet.state import Choice, Pairing
from kvrelay_router.fleet.table import Subset, Table, narrowed
from kvrelay_router.fleet.worker import Worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Limits:
    max_model_len: int
    capacity_tokens: int  # a request's prompt and output, less the last token, must fit in this


class Roster:
    """Workers with equal pairing settings form a group. Neither KV nor a sequence ever leaves its group."""

    def __init__(self, max_model_len: int | None) -> None:
        self.connected: dict[str, Worker] = {}  # by address
        self.by_boot_id: dict[str, Worker] = {}
        self.serving: list[Worker] = []  # those that take new requests
        self.table = Table()
        self.groups: dict[Pairing, Subset] = {}  # ready workers only
        self.limits: Limits | None = None
        self.conflict: str | None = None
        # At start-up a missing tier is probably still loading, and may yet turn out not to match.
        self.awaits_both_tiers = True
        self._max_model_len = max_model_len
        self._groups: dict[Pairing, list[Worker]] = {}
        self._serving = self.table.subset([])
        self._incumbent: Pairing | None = None  # the last group that had both tiers

    def add(self, worker: Worker) -> None:
        self.connected[worker.address] = worker
        self.table.add(worker)
        self.refresh()

    def remove(self, worker: Worker) -> None:
        del self.connected[worker.address]
        self.table.remove(worker)
        self.refresh()

    def refresh(self) -> None:
        self.by_boot_id = {worker.boot_id: worker for worker in self.connected.values()}
        self._groups = {}
        for worker in self.connected.values():
            if worker.is_ready:
                self._groups.setdefault(worker.pairing, []).append(worker)
        self.serving = [worker for pairing in self._serving_groups() for worker in self._groups[pairing]]
        self.groups = {pairing: self.table.subset(workers) for pairing, workers in self._groups.items()}
        self._serving = self.table.subset(self.serving)
        if self.serving:
            max_model_len = min(worker.info.max_model_len for worker in self.serving)
            self.limits = Limits(
                min(max_model_len, self._max_model_len or max_model_len),
                min(worker.info.capacity_tokens for worker in self.serving),
            )
        conflict = self._describe_conflict()
        if conflict and conflict != self.conflict:
            logger.error("%s", conflict)
        self.conflict = conflict

    def candidates(self, choice: Choice) -> Subset:
        """The ready workers, of either tier, that could take the choice to its end."""
        pairing, columns = choice.request.pairing, self.table.columns
        workers = self._serving if pairing is None else self.groups.get(pairing, self.table.subset([]))
        fitting: Subset = workers & (columns["max_length"] >= choice.max_length)
        if pairing is None and not fitting.any():
            return workers  # one of them will refuse it, and name the limit
        return narrowed(fitting, ~columns["is_quiet"])

    def _serving_groups(self) -> list[Pairing]:
        whole = [
            pairing
            for pairing, workers in self._groups.items()
            if any(worker.prefills for worker in workers) and any(worker.decodes for worker in workers)
        ]
        if whole:
            self._incumbent, self.awaits_both_tiers = whole[0], False
            return whole
        if self._incumbent is not None and self._incumbent in self._groups:
            return [self._incumbent]
        # Between two tiers that disagree, nothing says which has the model that was meant.
        return list(self._groups) if len(self._groups) == 1 and not self.awaits_both_tiers else []

    def _describe_conflict(self) -> str | None:
        if len(self._groups) < 2:
            return None
        first, second, *_ = sorted((workers[0] for workers in self._groups.values()), key=str)
        ours, theirs = dict(first.pairing), dict(second.pairing)
        names = sorted({name for name, _ in first.pairing ^ second.pairing})
        differences = ", ".join(
            f"{name} ({ours.get(name, 'unset')} and {theirs.get(name, 'unset')})" for name in names
        )
        return (
            f"Refusing to pair the {first} with the {second}: they differ in {differences}. "
            f"Start both with the same {' and '.join(names)}."
        )
