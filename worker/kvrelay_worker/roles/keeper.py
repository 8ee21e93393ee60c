"""Keeps a worker's role, and changes it at the word of one router."""

import logging
from collections.abc import Sequence

from kvrelay_core.engine_core import EngineCore
from kvrelay_core.request import Role, role_name
from kvrelay_core.scheduler.policy import SchedulingPolicy
from kvrelay_protos import worker_pb2 as pb
from kvrelay_rpc.wire import ROLE_FROM_WIRE, ROLE_TO_WIRE
from kvrelay_worker.roles.policy import PacedPolicy
from kvrelay_worker.roles.step_times import StepTimes

logger = logging.getLogger(__name__)

_LEASE_S = 3.0  # three missed assignments
_FORGET_S = 30.0  # long enough for a router to restart


class RoleKeeper:
    """Of the routers that assign roles, a worker follows the one with the lowest id.

    So the workers agree on a leader without a store, and each has only one, whatever the network does.
    """

    def __init__(
        self, core: EngineCore, policies: Sequence[SchedulingPolicy], *, is_fixed: bool = False
    ) -> None:
        self.times = StepTimes(len(core.schedulers))
        self._core = core
        self._is_fixed = is_fixed
        self._first_policies = policies
        self._roles = [policy.role for policy in policies]
        self._paced: list[PacedPolicy] = []
        self._leader = ""
        self._silent_s = 0.0  # the leader's

    def hear(self, assignment: pb.RoleAssignment) -> bool:
        """Returns whether the worker's role or leader changed."""
        is_outranked = self._leader and assignment.router_id > self._leader and self._silent_s < _LEASE_S
        if self._is_fixed or is_outranked or not assignment.tpot_s > 0:
            return False
        before = self._leader, self._roles
        # A router that takes over does not know yet what the last one did.
        wanted = {
            ROLE_FROM_WIRE.get(role) for role in assignment.roles if assignment.router_id == self._leader
        }
        roles = [role for role in Role if role in wanted] or self._roles
        self._leader, self._silent_s = assignment.router_id, 0.0
        self._paced = [PacedPolicy(role, self.times, assignment.ttft_s, assignment.tpot_s) for role in roles]
        self._adopt(self._paced)
        return before != (self._leader, self._roles)

    def tick(self, elapsed_s: float) -> None:
        self.times.update(elapsed_s)
        self._silent_s += elapsed_s
        if self._leader and self._silent_s >= _FORGET_S:
            logger.info("No router has assigned a role for %.0f s.", _FORGET_S)
            self._leader, self._paced = "", []
            self._adopt(self._first_policies)

    def describe(self, status: pb.WorkerStatus) -> None:
        status.roles.extend(ROLE_TO_WIRE[role] for role in self._roles)
        status.leader_id = self._leader
        pace, times = status.pace, self.times
        pace.prefill_load, pace.decode_load = times.prefill_load, times.decode_load
        pace.fixed_s, pace.chunk_s, pace.streams_s = times.fixed_s, times.chunk_s, times.streams_s
        pace.s_per_prompt_token = times.s_per_prompt_token
        if paced := self._paced:
            pace.prompt_slowdown = paced[0].prompt_slowdown()

    def _adopt(self, policies: Sequence[SchedulingPolicy]) -> None:
        if (roles := [policy.role for policy in policies]) != self._roles:
            logger.info("Changing role from %s to %s.", role_name(self._roles), role_name(roles))
            self._roles = roles
        for scheduler in self._core.schedulers:
            scheduler.set_policies(policies)
