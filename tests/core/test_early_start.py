"""A sequence that starts while its pages are still being restored. The simulation has the other histories."""

from kvrelay_core.scheduler.events import Stage
from tests.core.rig import Rig, prompt


def start_early(**fields):
    """A turn of 21 tokens, of which the first 16 are only in the lower tier, and its first step."""
    rig = Rig(12, save_ahead_pages=12, early_start_tokens=1)
    rig.add("earlier turn", prompt(17), max_tokens=1)
    rig.run()
    rig.cache.pool.forget(None)
    rig.add("turn", prompt(21), **fields)
    assert rig.scheduler.schedule() is None
    ((copy, _),) = rig.connector.pending
    rig.connector.fences[copy] = "fence"
    step = rig.scheduler.schedule()
    assert (step.fence, step.awaits_load) == ("fence", True)
    return rig, step


def end_step(rig, step, damaged=()):
    rig.connector.finish_copies()
    output = rig.device.run(step.plan)
    for position in damaged:
        rig.connector._ended[0].sources[position] = None
    rig.cache.poll(rig.now_s)
    rig.scheduler.update_from_output(step, output)


def test_the_restored_tokens_are_reported_with_the_load_and_not_with_the_prefill():
    rig, step = start_early(traceparent="traced")
    end_step(rig, step)
    stages = [(change.stage, change.restored_tokens) for change in rig.scheduler.take_events().stages]
    assert stages == [(Stage.LOAD, 0), (Stage.PREFILL, 16), (Stage.DECODE, 0)]


def test_a_slow_grammar_does_not_wait_for_the_mask_after_a_dropped_token():
    rig, step = start_early()
    rig.scheduler.set_awaits_mask(("turn", 0), True)
    end_step(rig, step, damaged=[2])
    assert not rig.scheduler.take_events().tokens
    rig.run()
    assert (rig.cached["turn"], rig.is_complete("turn")) == (8, True)
