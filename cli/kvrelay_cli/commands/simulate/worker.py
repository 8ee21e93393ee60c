"""A worker with the real scheduler, policies and messages, but no model and no sockets."""

from collections.abc import Callable, Sequence

from kvrelay_cli.commands.simulate.clock import VirtualClock
from kvrelay_cli.commands.simulate.connector import SimulatedConnector
from kvrelay_cli.commands.simulate.device import Device
from kvrelay_cli.commands.simulate.scenario import PAGE_SIZE, Scenario
from kvrelay_core.config import TransferConfig
from kvrelay_core.engine_core import EngineCore
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_core.request import EndReason
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.output import ModelRunnerOutput
from kvrelay_core.scheduler.policy import SchedulingPolicy
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet import Fleet
from kvrelay_router.fleet.client import Loss
from kvrelay_router.fleet.worker import Outbox, RemoteWorker
from kvrelay_rpc.wire import decode_continuation
from kvrelay_worker.cache_reports import CacheReporter
from kvrelay_worker.roles.keeper import RoleKeeper
from kvrelay_worker.server.streams import RouterSession, Sessions
from kvrelay_worker.status import status_of

_ROUTER = "router"
_MESSAGE_LATENCY_S = 0.0005
_STATUS_INTERVAL_S = 0.25
_IDLE_LOAD = 0.01
# A real worker's defaults on a large GPU.
_MAX_NUM_SEQS, _MAX_STEP_TOKENS, _MAX_CHUNKS = 1024, 8192, 64


class _DeliveringOutbox(Outbox):
    def __init__(self, clock: VirtualClock, deliver: Callable[[pb.SessionRequest], None]) -> None:
        super().__init__()
        self._clock = clock
        self._deliver = deliver

    def message(self) -> pb.SessionRequest:
        if not self._due.is_set():
            self._clock.after(_MESSAGE_LATENCY_S, lambda: self._deliver(self.take_now()))
        return super().message()


class SimulatedWorker:
    """A simulated worker, which joins the fleet when it is created."""

    def __init__(
        self,
        name: str,
        policies: Sequence[SchedulingPolicy],
        scenario: Scenario,
        clock: VirtualClock,
        fleet: Fleet,
        network: dict[str, SimulatedConnector],
    ) -> None:
        self.policies = policies
        self._clock = clock
        self._fleet = fleet
        self._network = network
        self._connector = network[name] = SimulatedConnector(scenario, clock, network, self._poll, self._wake)
        config = _scheduler_config(scenario)
        self._core = EngineCore(config, policies, [self._connector])
        self._roles = RoleKeeper(self._core, policies)
        self.device = Device(scenario.costs, clock, self._roles.times, self._complete)
        event_queues = {
            pb.TIER_DEVICE: [self._core.schedulers[0].cache.pool.kv_events],
            pb.TIER_CPU: [self._connector.kv_events],
        }
        self._sessions = Sessions(CacheReporter(event_queues, lambda: self._connector.fetch_cost))
        self._session = self._sessions.by_router[_ROUTER] = RouterSession(_ROUTER)
        self._drain_deadline_s: float | None = None
        self._status_is_due = False
        info = pb.WorkerInfo(
            boot_id=name,
            kv_address=name,
            max_model_len=config.max_model_len,
            capacity_tokens=config.capacity_tokens,
            page_size=PAGE_SIZE,
            max_num_seqs=config.max_num_seqs,
            cache_fingerprint=config.fingerprint,
        )
        self._as_seen = RemoteWorker(name, info, self._status(), _DeliveringOutbox(clock, self._receive))
        fleet.joined(self._as_seen)

    @property
    def role(self) -> str:
        return self._as_seen.role

    def reclaim(self, notice_s: float) -> None:
        if notice_s:
            self._drain_deadline_s = self._clock.now_s() + notice_s
            self._send_status()
        self._clock.after(notice_s, self._exit)

    def _exit(self) -> None:
        del self._network[self._as_seen.kv_address]
        self._as_seen.disconnect()
        self._fleet.lost(self._as_seen, Loss.CLOSED)

    def _receive(self, request: pb.SessionRequest) -> None:
        for handle in request.releases:
            self._core.release((_ROUTER, handle))
        for start in request.starts:
            self._session.handles.add(start.handle)
            self._core.add((_ROUTER, start.handle), decode_continuation(start.continuation))
        for handle in request.cancels:
            self._core.end((_ROUTER, handle), EndReason.CANCELLED)
        for handle in request.hand_offs:
            self._core.end((_ROUTER, handle), EndReason.HANDED_OFF)
        if request.watch_cache_one_in:
            self._sessions.cache_reporter.watch(_ROUTER, request.watch_cache_one_in, self._session.message)
        if request.HasField("assignment") and self._roles.hear(request.assignment):
            self._sessions.send_status()
        self._wake()

    def _complete(self, output: ModelRunnerOutput) -> None:
        self._core.update_from_output(0, output)
        self._wake()

    def _poll(self) -> None:
        self._core.poll(self._clock.now_s())

    def _wake(self) -> None:
        if not self._as_seen.connected:
            return
        self._poll()
        self.device.interrupt()
        while True:
            for steps in self._core.schedule():
                self.device.launch(steps[0])
            if self.device.is_busy or not self._connector.news:
                break
            self._poll()
        if events := self._core.take_events():
            self._sessions.publish(events)
        self._send()
        self._plan_status()

    def _plan_status(self) -> None:
        """Schedules the next status report. Unlike a real worker, one that has long been idle sends none."""
        if not self._status_is_due:
            self._status_is_due = True
            self._clock.after(_STATUS_INTERVAL_S, self._tick)

    def _tick(self) -> None:
        self._status_is_due = False
        if self._as_seen.connected:
            self._roles.tick(_STATUS_INTERVAL_S)
            self._send_status()
            times = self._roles.times
            if len(self._core) and not self.device.is_busy:  # it may be waiting for a lease to expire
                self._wake()
            elif self.device.is_busy or times.prefill_load + times.decode_load > _IDLE_LOAD:
                self._plan_status()

    def _send_status(self) -> None:
        self._sessions.send_status()
        self._send()

    def _send(self) -> None:
        if self._session.has_news.is_set():
            self._fleet.received(self._as_seen, self._session.take_message(self._status))

    def _status(self) -> pb.WorkerStatus:
        deadline_s = self._drain_deadline_s
        status = status_of(
            self._core.schedulers, None if deadline_s is None else deadline_s - self._clock.now_s()
        )
        self._roles.describe(status)
        return status


def _scheduler_config(scenario: Scenario) -> SchedulerConfig:
    layout = CacheLayout((), PAGE_SIZE, scenario.gpu_tokens // PAGE_SIZE + 1)
    save_ahead_pages = min(layout.num_pages // 8, 2 * _MAX_STEP_TOKENS // PAGE_SIZE)
    return SchedulerConfig(
        layout=layout,
        fingerprint="simulated",
        max_model_len=(layout.num_pages - 1) * layout.page_size,
        max_num_seqs=_MAX_NUM_SEQS,
        max_step_tokens=_MAX_STEP_TOKENS,
        max_chunks=_MAX_CHUNKS,
        lease_s=TransferConfig().lease_s,
        save_ahead_pages=save_ahead_pages if scenario.cpu_tokens else None,
    )
