"""An EngineCore of several replicas, with no device."""

from itertools import count

from kvrelay_core.engine_core import EngineCore
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, SamplingParams
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_decode.policy import DecodePolicy
from testing.bare_engine import NoConnector

_handles = count()


def make_core(size, max_num_seqs=64, **settings):
    config = SchedulerConfig(CacheLayout((), 16, 500), "", 512, max_num_seqs, 256, 8, 30, **settings)
    connectors = [NoConnector() for _ in range(size)]
    return EngineCore(config, [DecodePolicy()], connectors, max_steps_in_flight=2)


def add(core, prompt, request_id=None, *, max_tokens=1, prompt_logprobs=None, **fields):
    """Returns the replica that it lands on."""
    id, params = ("", next(_handles)), SamplingParams(max_tokens, prompt_logprobs=prompt_logprobs)
    core.add(id, Continuation(request_id or str(id), Prompt(prompt), params, **fields))
    (home,) = [index for index, scheduler in enumerate(core.schedulers) if id in scheduler]
    return home
