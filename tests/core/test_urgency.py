"""How steps are shaped around an urgent prompt."""

from tests.core.rig import Rig, prompt

SIZES = {"max_model_len": 4096, "max_step_tokens": 4096}


def computed_by_step(rig):
    """Each step's prompt tokens and decoding rows, to the end."""
    steps = []
    while step := rig.scheduler.schedule():
        steps.append((sum(len(chunk.token_ids) for chunk in step.plan.chunks), len(step.decodes)))
        rig.scheduler.update_from_output(step, rig.device.run(step.plan))
    return steps


def beside_a_stream(num_tokens, priority, is_light=True):
    rig = Rig(2048, **SIZES)
    rig.add("stream", prompt(4), max_tokens=30, priority=1)
    rig.step()
    rig.add("new", prompt(num_tokens, first=9), max_tokens=1, priority=priority, is_light=is_light)
    return rig


def test_an_urgent_prompt_has_large_chunks_and_every_other_step_to_itself():
    assert computed_by_step(beside_a_stream(2500, 0))[:4] == [(1024, 0), (1024, 1), (452, 0), (0, 1)]


def test_a_prompt_of_the_same_priority_leaves_the_stream_in_every_step():
    assert all(num_decoding for _, num_decoding in computed_by_step(beside_a_stream(2500, 1)))


def test_one_tenants_priorities_do_not_shape_steps():
    rig = beside_a_stream(2500, 0, is_light=False)
    assert computed_by_step(rig) == computed_by_step(beside_a_stream(2500, 1, is_light=False))
    assert not rig.scheduler.urgency.expects_urgent


def test_after_an_urgent_prompt_less_urgent_ones_go_in_chunks_of_half_its_length():
    rig = beside_a_stream(600, 0)
    rig.run()
    rig.add("later", prompt(700, first=20), max_tokens=1, priority=1)
    assert computed_by_step(rig) == [(300, 0), (300, 0), (100, 0)]


def test_no_step_comes_between_a_preemption_and_the_urgent_prompt_that_waits_for_it():
    rig = Rig(64, max_num_seqs=2)
    for name in ("first", "second"):
        rig.add(name, prompt(4), max_tokens=8, salt=name, priority=1)
    rig.step()
    in_flight = rig.scheduler.schedule()
    rig.add("urgent", prompt(8, first=9), priority=0, is_light=True)
    assert rig.scheduler.schedule() is None
    rig.scheduler.update_from_output(in_flight, rig.device.run(in_flight.plan))
    rig.step()
    assert len(rig.tokens["urgent"]) == 1
    rig.run()
    assert all(map(rig.is_complete, ("first", "second", "urgent")))
