"""Placing sequences on replicas, and stepping them together."""

from kvrelay_core.config import Speculation
from kvrelay_core.kv_cache.events import KVEventQueue, MergedKVEventQueue
from kvrelay_core.scheduler.output import ModelRunnerOutput
from kvrelay_core.scheduler.replicas import schedule_together
from kvrelay_worker.loop import StepCounts
from tests.core.cores import add, make_core


def finish_all(core):
    for scheduler in core.schedulers:
        while step := scheduler.schedule():
            scheduler.update_from_output(step, ModelRunnerOutput([[7]] * len(step.sampled)))
    assert len(core) == 0


def test_strangers_go_to_the_emptiest_and_a_request_stays_together():
    core = make_core(3)
    assert [add(core, [index], f"r{index}") for index in range(3)] == [0, 1, 2]
    assert {add(core, [1], "r1", choice=choice) for choice in range(20)} == {1}
    finish_all(core)
    assert add(core, [2, 7], "r2") == 2  # a later attempt, though it has no full page


def test_a_prefix_draws_sequences_until_its_replica_is_much_fuller():
    core, prefix = make_core(2), list(range(48))
    assert [add(core, [*prefix[:length], 99]) for length in (16, 48)] == [0, 1]
    finish_all(core)
    homes = [add(core, [*prefix, 100 + index]) for index in range(40)]
    assert homes[:4] == [1] * 4
    assert homes.count(0) >= 15


def test_suspects_share_a_scheduler_so_that_they_take_turns():
    core = make_core(2)
    assert {add(core, [index], alone=True) for index in range(4)} == {0}


def test_replicas_that_share_experts_step_in_one_shape():
    core, counts = make_core(3), StepCounts(None)
    assert schedule_together(core.schedulers) == [None] * 3
    add(core, [1] * 5)
    add(core, [2] * 12)
    plans = [step.plan for step in schedule_together(core.schedulers)]
    assert [plan.num_tokens for plan in plans] == [5, 12, 0]
    assert {plan.shape for plan in plans} == {plans[1].own_shape}
    assert [plan.num_pairs for plan in plans] == [5 * 2, 12 * 6, 0]
    assert {plan.most_pairs for plan in plans} == {12 * 6}
    counts.count(plans)
    assert (counts.padding_tokens, counts.uneven) == (7 + 12, {"unequal": 1, "empty": 1})
    assert (counts.by_kind["prefill"], counts.by_kind["idle"]) == (2, 1)


def test_if_one_replica_must_run_without_a_graph_then_all_do():
    core = make_core(2)
    for prompt_logprobs in (None, 0):
        add(core, [1] * 5, prompt_logprobs=prompt_logprobs)
        steps = schedule_together(core.schedulers)
        assert [step.plan.skips_graph for step in steps] == [prompt_logprobs is not None] * 2


def test_replicas_that_share_experts_verify_drafts_together_or_not_at_all():
    core = make_core(3, speculation=Speculation("ngram", 3))

    def run_step(*drafts):
        """Every draft is rejected. Returns each replica's tokens for a decoding row."""
        steps = schedule_together(core.schedulers)
        for scheduler, step, held in zip(core.schedulers, steps, drafts, strict=True):
            scheduler.update_from_output(
                step, ModelRunnerOutput([[7]] * len(step.sampled), drafts=[held] * len(step.decodes))
            )
            assert all(sequence.num_scheduled == sequence.num_computed for sequence in scheduler.running)
        return [step.plan.decode_tokens for step in steps]

    assert [add(core, [index], max_tokens=9) for index in range(2)] == [0, 1]
    assert run_step([1, 2, 3], [], []) == [1, 1, 1]
    assert run_step([1, 2, 3], [1, 2, 3], []) == [1, 1, 1]  # only the first had drafts
    assert run_step([], [], []) == [4, 4, 4]  # the idle one too


def test_a_page_is_gone_only_when_no_replica_has_it():
    first, second = KVEventQueue(lambda: [b"a"]), KVEventQueue(lambda: [b"a", b"b"])
    union = MergedKVEventQueue([first, second])
    union.is_on = True
    assert set(union.held()) == {b"a", b"b"}
    second.note(b"a", held=False)
    second.note(b"b", held=False)
    first.note(b"c", held=True)
    assert union.take() == {b"a": True, b"b": False, b"c": True}
    first.note(b"a", held=False)
    assert union.take() == {b"a": False}


def test_a_prefix_does_not_draw_a_sequence_to_a_full_replica_while_another_has_a_row():
    core, prefix = make_core(2, max_num_seqs=2), list(range(48))
    assert add(core, [*prefix, 99]) == 0
    finish_all(core)
    assert [add(core, [*prefix, 100 + index]) for index in range(4)] == [0, 0, 1, 1]


def test_a_sequence_goes_to_a_replica_where_it_can_take_a_row_from_a_less_urgent_one():
    core = make_core(2, max_num_seqs=2)
    assert [add(core, [1], priority=priority) for priority in (-1, 1, -1, 1)] == [0, 1, 0, 1]
    assert add(core, [2], priority=0) == 1
