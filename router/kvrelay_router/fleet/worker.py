"""A worker as one session sees it. A worker that reconnects is a new Worker, with no attempts."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from kvrelay_core.request import Goal, Role
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet.load import Load
from kvrelay_router.fleet.state import Attempt, Choice, Pairing
from kvrelay_rpc.addresses import join_address, split_address
from kvrelay_rpc.framing import GrammarSlots
from kvrelay_rpc.wire import ROLE_FROM_WIRE

_RELEASES_REMEMBERED = 2048
_UNMEASURED_FETCH_COST = 0.25  # a link of 25 GB/s, for an 8B model on an H200
_LANE_TOTALS = (
    "prefilled_tokens", "generated_tokens", "received_tokens", "restored_tokens",
    "preemptions", "drafted_tokens", "accepted_tokens",
)  # fmt: skip


class Outbox:
    """Gathers what is to be sent, so that one turn of the event loop makes at most one message."""

    def __init__(self) -> None:
        self._message = pb.SessionRequest()
        self._due = asyncio.Event()
        self._sent_releases: deque[int] = deque(maxlen=_RELEASES_REMEMBERED)

    def message(self) -> pb.SessionRequest:
        """The next message, to add to. It will be sent even if it stays empty, as a heartbeat."""
        self._due.set()
        return self._message

    async def take(self) -> pb.SessionRequest:
        await self._due.wait()
        return self.take_now()

    def take_now(self) -> pb.SessionRequest:
        self._due.clear()
        message, self._message = self._message, pb.SessionRequest()
        self._sent_releases.extend(message.releases)
        return message

    def doubtful_releases(self) -> list[int]:
        """Those not sent, and the latest that were, which a dead connection may have swallowed."""
        return [*self._sent_releases, *self._message.releases]


class Worker:
    def __init__(self, address: str, info: pb.WorkerInfo, status: pb.WorkerStatus, outbox: Outbox) -> None:
        self.address = address
        self.info = info
        self.status = status
        self.outbox = outbox
        self.grammar_slots = GrammarSlots(info.grammar_slots)
        self.boot_id = info.boot_id
        self.pairing: Pairing = frozenset(info.pairing.items())
        self.kv_address = info.kv_address or join_address(split_address(address)[0], info.kv_port)
        self.roles = frozenset(ROLE_FROM_WIRE[lane.role] for lane in status.lanes)
        self.prefills, self.decodes = Role.PREFILL in self.roles, Role.DECODE in self.roles
        self.max_length = min(info.max_model_len, info.capacity_tokens) + 1  # the last token needs no KV
        num_replicas = max(1, info.num_replicas)
        self.load = Load(info.capacity_tokens * num_replicas, info.max_num_seqs * num_replicas)
        self.fetch_cost = _UNMEASURED_FETCH_COST  # of pulling a token's KV, over that of computing it
        self.row = -1  # this and the next are the table's
        self.on_change: Callable[[Worker], None] = lambda _: None
        self.connected = True
        self.quiet = False  # late with its heartbeat, but not yet given up for dead
        self.draining = False
        self.attempts: dict[int, Attempt] = {}
        self.inbound: dict[Choice, int] = {}  # the choices whose target it is, and their lengths
        self.trial: Attempt | None = None  # of the suspect that runs alone here
        self.clearings: deque[asyncio.Future[bool]] = deque()  # the one asked for, and the one to follow
        self.report(status)

    def __str__(self) -> str:
        tier = "colocated" if len(self.roles) > 1 else next(iter(self.roles))
        return f"{tier} worker {self.address}"

    @property
    def is_ready(self) -> bool:
        return self.connected and not self.draining

    @property
    def has_room(self) -> bool:
        # Nothing new joins a suspect, or a second bad request could get an innocent one refused.
        return self.load.has_room and self.trial is None

    def report(self, status: pb.WorkerStatus) -> None:
        self.status, self.draining, load = status, status.draining, self.load
        num_sequences = status.waiting + sum(lane.running for lane in status.lanes)
        load.foreign_sequences = max(0, num_sequences - load.own_sequences)
        load.waiting_tokens = status.waiting_tokens
        load.used_tokens = load.capacity_tokens * status.pages_in_use // max(1, status.pages_total)
        load.foreign_backlog_tokens = max(0, status.backlog_tokens - load.backlog_tokens)
        self.on_change(self)

    def set_quiet(self, quiet: bool) -> None:
        if quiet != self.quiet:
            self.quiet = quiet
            self.on_change(self)

    def add(self, attempt: Attempt) -> None:
        self.attempts[attempt.handle] = attempt
        self._count(attempt, +1)
        if attempt.alone:
            self.trial = attempt
        self.on_change(self)

    def remove(self, attempt: Attempt) -> None:
        del self.attempts[attempt.handle]
        self._count(attempt, -1)
        if self.trial is attempt:
            self.trial = None
        self.on_change(self)

    def advance(self, attempt: Attempt, num_prefilled: int) -> None:
        """The attempt has its pages, and KV in them for this many tokens."""
        self._count(attempt, -1)
        attempt.admitted, attempt.num_prefilled = True, num_prefilled
        attempt.backlog_tokens = attempt.num_tokens - num_prefilled
        self._count(attempt, +1)
        self.on_change(self)

    def expect(self, choice: Choice) -> None:
        self.inbound[choice] = choice.length
        self.load.inbound_sequences += 1
        self.load.inbound_tokens += choice.length
        self.on_change(self)

    def stop_expecting(self, choice: Choice) -> None:
        self.load.inbound_sequences -= 1
        self.load.inbound_tokens -= self.inbound.pop(choice)
        self.on_change(self)

    def clear_cache(self) -> asyncio.Future[bool]:
        """True once it has answered, or False if it is lost. One at a time, or two might share an answer."""
        if not self.clearings:
            self.outbox.message().clear_cache = True
        if len(self.clearings) < 2:
            self.clearings.append(asyncio.get_running_loop().create_future())
        return self.clearings[-1]

    def cache_was_cleared(self) -> None:
        if self.clearings:
            self.clearings.popleft().set_result(True)
        if self.clearings:
            self.outbox.message().clear_cache = True

    def disconnect(self) -> None:
        self.connected = False
        while self.clearings:
            self.clearings.popleft().set_result(False)
        for attempt in self.attempts.values():
            if attempt.goal is Goal.HAND_OFF or attempt.handing_off:  # it may become a lease unseen
                self.outbox.message().releases.append(attempt.handle)

    def resume_from(self, earlier: "Worker") -> None:
        """Leases outlive a session, so the releases that may not have arrived are sent again."""
        self.outbox.message().releases.extend(earlier.outbox.doubtful_releases())

    def describe(self) -> list[dict[str, Any]]:
        """An entry of GET /admin/workers for each lane."""
        state = "ready" if self.is_ready else "draining" if self.connected else "down"
        return [
            {
                "id": f"{ROLE_FROM_WIRE[lane.role]}-{self.boot_id}",
                "role": ROLE_FROM_WIRE[lane.role].value,
                "address": self.address,
                "pid": self.info.pid,
                "ranks": list(self.info.rank_pids),
                "state": state,
                "running": lane.running if self.connected else 0,
                "pages_in_use": self.status.pages_in_use if self.connected else 0,
                "pages_total": self.status.pages_total,
                **{name: getattr(lane, name) for name in _LANE_TOTALS},
            }
            for lane in self.status.lanes
        ]

    def _count(self, attempt: Attempt, sign: int) -> None:
        if attempt.goal is not Goal.PREFETCH:
            self.load.own_sequences += sign
            self.load.backlog_tokens += sign * attempt.backlog_tokens
            self.load.unadmitted_tokens += 0 if attempt.admitted else sign * attempt.num_tokens
