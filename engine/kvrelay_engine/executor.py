"""Runs plans in order without blocking the worker's event loop, with several in flight."""

import asyncio
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch

from kvrelay_core.plan import Plan, StepResult
from kvrelay_engine.runner import LaunchedStep, Runner
from kvrelay_engine.sampling import GrammarMasks


class Executor(Protocol):
    """Each `forward` is followed by one `sample`. After any exception the device cannot be trusted."""

    def forward(self, plan: Plan) -> None: ...

    def sample(self, masks: GrammarMasks | None) -> "asyncio.Future[StepResult]":
        """Resolves once the device has finished the whole plan."""

    def is_progressing(self) -> bool:
        """Whether a step that has not ended since the last call is merely a long one."""


class CpuExecutor:
    """Computing blocks, so it has a thread of its own."""

    def __init__(self, runner: Runner, num_threads: int) -> None:
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "compute", torch.set_num_threads, (num_threads,))
        self._clock = time.pthread_getcpuclockid(self._thread.submit(threading.get_ident).result())
        self._worked_s = 0.0
        self._forwarded: Future[LaunchedStep]

    def forward(self, plan: Plan) -> None:
        self._forwarded = self._thread.submit(self._runner.forward, plan)

    def sample(self, masks: GrammarMasks | None) -> "asyncio.Future[StepResult]":
        return asyncio.wrap_future(self._thread.submit(self._finish, self._forwarded, masks))

    def is_progressing(self) -> bool:
        before_s, self._worked_s = self._worked_s, time.clock_gettime(self._clock)
        return self._worked_s > before_s

    def _finish(self, forwarded: Future[LaunchedStep], masks: GrammarMasks | None) -> StepResult:
        step = forwarded.result()
        self._runner.sample(step, masks)
        return step.collect()


class GpuExecutor:
    """Launches never block, so they are made on the caller's thread. Another waits for the results."""

    def __init__(self, runner: Runner, longest_s_per_token: float) -> None:
        self._runner = runner
        self._longest_s_per_token = longest_s_per_token
        self._waiter = ThreadPoolExecutor(1, "wait", torch.cuda.set_device, (torch.cuda.current_device(),))
        self._allowed_s: deque[float] = deque()  # how long each step in flight may take
        self._started_s = 0.0  # of the first of them
        self._forwarded: LaunchedStep

    def forward(self, plan: Plan) -> None:
        self._forwarded = self._runner.forward(plan)
        if not self._allowed_s:
            self._started_s = time.monotonic()
        self._allowed_s.append(plan.num_tokens * self._longest_s_per_token)

    def sample(self, masks: GrammarMasks | None) -> "asyncio.Future[StepResult]":
        self._runner.sample(self._forwarded, masks)
        ended = torch.cuda.Event()
        ended.record()
        result = asyncio.wrap_future(self._waiter.submit(_collect, self._forwarded, ended))
        result.add_done_callback(self._start_next)
        return result

    def is_progressing(self) -> bool:
        return bool(self._allowed_s) and time.monotonic() < self._started_s + self._allowed_s[0]

    def _start_next(self, _: object) -> None:
        self._allowed_s.popleft()
        self._started_s = time.monotonic()


def _collect(step: LaunchedStep, ended: torch.cuda.Event) -> StepResult:
    ended.synchronize()
    return step.collect()
