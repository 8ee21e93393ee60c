"""Which steps run eagerly, and why. With no GPU, a graph is an object that counts its replays."""

from functools import partial
from unittest.mock import Mock

import pytest

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import StepShape
from kvrelay_engine.layers.base import GraphLimit
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.runner.cuda_graphs import CudaGraphs, EagerReason
from kvrelay_engine.runner.shapes import Padding
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine

LIMITS = EngineLimits(4096, max_num_seqs=8, max_step_tokens=4096, max_chunks=2, page_size=16)


@pytest.mark.parametrize(
    ("padding", "shape", "reason"),
    [
        (None, StepShape(1, False), EagerReason.NO_GRAPHS),
        (Padding(LIMITS), StepShape(2049, True), EagerReason.TOO_LARGE),
        (Padding(LIMITS, GraphLimit(512, 1)), StepShape(513, True), EagerReason.TOO_LARGE),
    ],
)
def test_a_shape_that_has_no_graph_by_design_runs_quietly(caplog, padding, shape, reason):
    launched = []
    assert CudaGraphs(padding).run(partial(launched.append, shape), shape) is reason
    assert (launched, caplog.text) == ([shape], "")


def test_a_shape_that_should_have_a_graph_is_warned_of_once(caplog):
    graphs, graph, launched = CudaGraphs(Padding(LIMITS)), Mock(), []
    captured, missed = StepShape(1, False), StepShape(2, False)
    graphs._graphs[launched.append, (captured,)] = graph
    reasons = [graphs.run(partial(launched.append, shape), shape) for shape in (captured, missed, missed)]
    assert reasons == [None, EagerReason.NOT_CAPTURED, EagerReason.NOT_CAPTURED]
    assert (graph.replay.call_count, launched) == (1, [missed, missed])
    assert caplog.text.count("has no CUDA graph") == 1


def test_a_long_context_passes_its_shapes_graph_by():
    graphs, graph, launched, shape = CudaGraphs(Padding(LIMITS)), Mock(), [], StepShape(16, True)
    graphs._graphs[launched.append, (shape,)] = graph
    assert graphs.run(partial(launched.append, shape), shape, long_context=True) is EagerReason.LONG_CONTEXT
    assert (graph.replay.call_count, launched) == (0, [shape])


def test_the_engine_counts_eager_steps_by_reason(checkpoint):
    engine = start_engine(ModelSource("tiny", checkpoint(), ""), EngineConfig("cpu", kv_cache_bytes=1 << 20))
    params = SamplingParams(max_tokens=4, prompt_logprobs=1)
    BareEngine(engine.executor, engine.limits, engine.layout).generate([[5, 6, 7]], params)
    counted = {reason: count for reason, count in engine.eager_steps.items() if count}
    assert counted == {"prompt_logprobs": 1, "no_graphs": 3}
