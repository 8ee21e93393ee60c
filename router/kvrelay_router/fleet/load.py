"""How many workers a load needs, from what they measure of their steps. Every router finds the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from kvrelay_router.fleet.worker import RemoteWorker


@dataclass(frozen=True, slots=True)
class FleetLoad:
    prefill_workers: float  # that the prompts would keep busy
    decode_workers: (
        float  # that the streams would, in the largest batches that the target and the pools allow
    )
    backlog_s: float  # one worker's time for the prompts that are still to be computed
    prompt_share: float  # of a step as long as the target, what streams would leave if all were colocated


def load_of(workers: Sequence[RemoteWorker], tpot_s: float) -> FleetLoad:
    paces = [worker.status.pace for worker in workers]
    prefill = sum(pace.prefill_load for pace in paces)
    decode = sum(_decode_workers(worker, tpot_s) for worker in workers)
    backlog_s = sum(
        w.status.backlog_tokens * w.status.pace.s_per_prompt_token / w.num_replicas for w in workers
    )
    if not (measured := [pace for pace in paces if pace.fixed_s]):
        return FleetLoad(prefill, decode, backlog_s, 1.0)
    # This rests on the work that arrives, and not on today's steps, which a change of roles would alter.
    fixed_s = median(pace.fixed_s for pace in measured)
    streams_share = sum(pace.decode_load for pace in paces) / len(paces)
    step_s = fixed_s / max(1 - streams_share - prefill / len(paces), fixed_s / tpot_s)
    chunk_s = median([pace.chunk_s for pace in measured if pace.s_per_prompt_token] or [0.0])
    taken_s = fixed_s + chunk_s + streams_share * step_s
    return FleetLoad(prefill, decode, backlog_s, 1 - taken_s / tpot_s)


def _decode_workers(worker: RemoteWorker, tpot_s: float) -> float:
    """A worker with one stream is as busy as one with a hundred, so a step's fixed time counts in part."""
    status, pace = worker.status, worker.status.pace
    most_streams_s = max(tpot_s - pace.fixed_s, pace.fixed_s / 2)  # the target may be out of reach
    running = sum(lane.running for lane in status.lanes)
    fullness = max(status.pages_in_use / max(1, status.pages_total), running / worker.load.max_num_seqs)
    if fullness and pace.streams_s and not status.backlog_tokens:  # or prompts hold some of those pages
        most_streams_s = min(most_streams_s, pace.streams_s / fullness)
    return min(1.0, pace.decode_load * (1 + pace.fixed_s / most_streams_s))
