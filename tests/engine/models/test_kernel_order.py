"""The kernels that a step calls, in order. They make up its CUDA graph, so a change here changes speed."""

import pytest

from kvrelay_kernels import attention, delta, experts, latent, layers, sparse
from testing.checkpoints import random_prompt
from testing.model_steps import Steps, load

MLP = "norm_activate add_linear"
MOE = "route add_experts"
ATTENTION = "norm_linear rotate_and_store attend add_linear"
GATED_ATTENTION = "norm_linear rotate_and_store attend gate add_linear"
DELTA_NET = "norm_linear mix add_linear"
ABSORBED = "project_heads attend_absorbed project_heads add_linear"
MLA = f"norm_linear norm_linear rotate_and_store attend_expanded {ABSORBED}"
INDEXER = "norm_linear norm_linear norm_linear rotate_and_store choose"
SPARSE_MLA = f"norm_linear {INDEXER} norm_linear rotate_and_store {ABSORBED}"

# The layers, and the plans that the step makes once for all of them.
ORDERS = {
    "llama": ([ATTENTION, MLP] * 2, "plan"),
    "qwen3": ([ATTENTION, MLP] * 2, "plan"),
    "qwen3_moe": ([ATTENTION, MOE] * 2, "plan"),
    "gpt_oss": ([ATTENTION, MOE] * 2, "plan plan"),
    "granitemoe": ([ATTENTION, MOE] * 2, "plan"),
    # Of these, `zeros` and `add_normed` launch nothing on a GPU.
    "gemma3_text": ([f"zeros {block} add_normed" for block in (ATTENTION, MLP)] * 3, "plan plan plan"),
    "qwen3_5_text": ([DELTA_NET, MLP] * 3 + [GATED_ATTENTION, MLP], "plan plan"),
    "qwen3_next": ([DELTA_NET, MOE] * 3 + [GATED_ATTENTION, MOE], "plan plan"),
    "deepseek_v3": ([MLA, MLP, MLA, MOE], "plan_expanded plan_absorbed"),
    "glm_moe_dsa": ([SPARSE_MLA, MLP, SPARSE_MLA, MOE], "plan_absorbed"),
}


class RecordedKernels:
    def __init__(self, kernels, calls):
        self._kernels, self._calls = kernels, calls

    def __getattr__(self, name):
        member = getattr(self._kernels, name)
        if not callable(member):
            return member
        return lambda *args, **options: self._calls.append(name) or member(*args, **options)


@pytest.fixture
def calls(monkeypatch):
    names = []
    for package in (attention, delta, experts, latent, layers, sparse):
        monkeypatch.setattr(
            package, "select", lambda mode, select=package.select: RecordedKernels(select(mode), names)
        )
    return names


@pytest.mark.parametrize("family", ORDERS)
def test_a_step_with_a_chunk_and_a_decode_calls_these_kernels(checkpoint, calls, family):
    steps = Steps(load(checkpoint(family)), [random_prompt(5), random_prompt(1)])
    calls.clear()
    steps.run([5, 1])
    blocks, plans = ORDERS[family]
    expected = " ".join(["embed", *blocks, "materialize norm_linear"])
    assert [name for name in calls if not name.startswith("plan")] == expected.split()
    assert [name for name in calls if name.startswith("plan")] == plans.split()
