"""When a mixture of experts takes a prompt in full steps."""

import pytest

from tests.core.rig import Rig, prompt

SIZES = {"max_model_len": 8192, "max_step_tokens": 4096, "has_experts": True}


def first_chunk_tokens(rig):
    rig.add("long", prompt(5000, first=9), max_tokens=1)
    (chunk,) = rig.scheduler.schedule().plan.chunks
    return len(chunk.token_ids)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, 4096), ({"num_stages": 2}, 2048), ({"shares_experts": True}, 2048)]
)
def test_a_step_is_full_unless_other_stages_or_replicas_wait_for_it(settings, expected):
    assert first_chunk_tokens(Rig(2048, **SIZES, **settings)) == expected


def test_a_stream_that_sits_out_a_step_does_not_wait_for_a_full_one():
    rig = Rig(2048, **SIZES)
    rig.add("stream", prompt(4), max_tokens=30)
    rig.step()
    rig.scheduler.set_awaits_mask(("stream", 0), True)
    assert first_chunk_tokens(rig) == 2048
