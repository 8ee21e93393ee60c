"""What a scheduler has to say about itself to the routers."""

from kvrelay_core.scheduler import Scheduler
from kvrelay_protos import worker_pb2 as pb
from kvrelay_rpc.wire import ROLE_TO_WIRE


def status_of(scheduler: Scheduler, drain_left_s: float | None) -> pb.WorkerStatus:
    running, waiting = list(scheduler.running), list(scheduler.waiting)
    return pb.WorkerStatus(
        draining=drain_left_s is not None,
        drain_left_s=max(drain_left_s or 0.0, 0.0),
        lanes=[
            pb.LaneStatus(
                role=ROLE_TO_WIRE[lane.role],
                running=sum(sequence.lane is lane for sequence in running),
                prefilled_tokens=lane.prefilled_tokens,
                generated_tokens=lane.generated_tokens,
                received_tokens=lane.received_tokens,
                restored_tokens=lane.restored_tokens,
                preemptions=lane.preemptions,
            )
            for lane in scheduler.lanes
        ],
        pages_total=len(scheduler.cache.pool.pages),
        pages_in_use=scheduler.cache.num_pinned,
        waiting=len(waiting),
        waiting_tokens=sum(len(sequence.token_ids) for sequence in waiting),
        backlog_tokens=scheduler.backlog_tokens,
    )
