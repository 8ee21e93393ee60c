from kvrelay_core.kv_cache.keys import KeyScheme
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, Role, SamplingParams
from kvrelay_core.scheduler.events import LaneTotals
from kvrelay_core.scheduler.policy import StepLoad
from kvrelay_core.scheduler.sequence import SequenceState
from kvrelay_prefill.policy import PrefillPolicy


def prompt(num_tokens, admitted_s, priority=0):
    continuation = Continuation(
        "",
        Prompt([0] * num_tokens),
        SamplingParams(1),
        priority=priority,
        admitted_ns=int(admitted_s * 1e9),
    )
    return SequenceState(("", num_tokens), continuation, KeyScheme("", 16), "", LaneTotals(Role.PREFILL))


def test_a_long_prompt_takes_small_steps_only_beside_running_streams():
    size = PrefillPolicy().step_tokens
    assert size(StepLoad(num_decoding=0, backlog_tokens=16000, max_step_tokens=8192)) == 2048
    assert size(StepLoad(0, 16000, 8192, has_experts=True)) == 8192
    assert size(StepLoad(num_decoding=30, backlog_tokens=16000, max_step_tokens=8192)) == 512
    for serves_agents, has_experts, expected in [(True, False, 512), (False, True, 512), (True, True, 2048)]:
        assert size(StepLoad(30, 16000, 8192, serves_agents, has_experts)) == expected
    assert size(StepLoad(num_decoding=30, backlog_tokens=30000, max_step_tokens=8192)) > 2048


def test_a_short_prompt_overtakes_a_long_one_only_for_a_while():
    order = PrefillPolicy().chunk_order
    long, soon, late, urgent = prompt(40000, 0), prompt(10, 0.1), prompt(11, 7), prompt(50000, 9, priority=-1)
    assert order([long, soon, late, urgent]) == [urgent, soon, long, late]
