"""The manager with its real helper processes, the real step loop, and a device that draws from the masks."""

import asyncio
import contextlib
import gc
import itertools
import json
import os
import signal
from collections import defaultdict

import numpy as np
import psutil
import pytest

from kvrelay_core.config import AUTO_SPECULATION, EngineConfig, ModelSource
from kvrelay_core.engine_core import EngineCore
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, EndReason, SamplingParams
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.output import ModelRunnerOutput
from kvrelay_decode.policy import DecodePolicy
from kvrelay_prefill.policy import PrefillPolicy
from kvrelay_worker.intake import Intake
from kvrelay_worker.loop import StepLoop
from kvrelay_worker.roles.step_times import StepTimes
from kvrelay_worker.rule_masks import RuleMasks
from kvrelay_worker.structured_output import manager
from testing.bare_engine import NoConnector
from testing.checkpoints import FIRST_PLAIN_ID, TOKENIZER_SIZE, build_tokenizer
from testing.grammars import chain_of_definitions

DIGITS = "start: /[0-9]{40}/"


class MaskDevice:
    """Draws the lowest plain token that a row's mask allows."""

    def forward(self, plan, fence=None):
        self._plan = plan

    def sample(self, masks):
        plan, width = self._plan, self._plan.decode_tokens
        drawn = [FIRST_PLAIN_ID] * (len(plan.sampled_rows) + len(plan.decode_rows) * (width - 1))
        for index, mask in zip(masks.indices, masks.bitmask, strict=True) if masks else ():
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            drawn[index] = int(min(allowed, key=lambda t: (t < FIRST_PLAIN_ID, t), default=0))
        token_ids = []
        for index, drafts in enumerate(plan.drafts):
            own, size = drawn[index * width :], 1
            while size <= len(drafts) and own[size - 1] == drafts[size - 1] and own[size]:
                size += 1
            token_ids.append(own[:size])
        token_ids += [[token_id] for token_id in drawn[len(token_ids) * width :]]
        loop = asyncio.get_running_loop()
        loop.call_later(0.001, (output := loop.create_future()).set_result, ModelRunnerOutput(token_ids))
        return output

    def slack_s(self):
        return 0

    def count(self, plans):
        pass


class Rig:
    def __init__(self, folder, speculation):
        layout, num_drafts = CacheLayout((), 16, 4096), speculation.num_drafts if speculation else 0
        config = SchedulerConfig(layout, "", 1 << 15, 64, 256, 8, 30, speculation=speculation)
        core = EngineCore(config, [PrefillPolicy(), DecodePolicy()], [NoConnector()], max_steps_in_flight=2)
        self.lane = core.schedulers[0].lanes[-1]
        self.tokens, self.ended, self._handles = defaultdict(list), {}, itertools.count()
        self._wake, device = asyncio.Event(), MaskDevice()
        model = ModelSource("m", folder, "")
        self.manager = manager.StructuredOutputManager(model, TOKENIZER_SIZE, num_drafts, core, self._wake)
        rules = RuleMasks(TOKENIZER_SIZE, core)
        self.intake = Intake(core, self.manager, rules, TOKENIZER_SIZE, self._wake, self._publish)
        loop = StepLoop(EngineConfig(), core, [device], self.manager, rules, device, StepTimes(1), self._wake)
        self.task = asyncio.create_task(loop.run(self._publish))

    def start(self, grammar, emitted=(), max_tokens=30_000):
        id, params = ("router", next(self._handles)), SamplingParams(max_tokens, grammar=grammar)
        self.intake.start(id, Continuation(str(id), Prompt([5, 6]), params, output_token_ids=list(emitted)))
        self._wake.set()
        return id

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                assert not self.task.done(), self.task.result()
                await asyncio.sleep(0.002)

    async def end_of(self, id):
        await self.until(lambda: id in self.ended)
        return self.ended[id]

    def helpers_of(self, grammar):
        return [shard.helper._pid for shard in self.manager._shards.get(grammar, ())]

    def _publish(self, events):
        for id, _, token_id in events.tokens:
            self.tokens[id].append(token_id)
        self.ended.update((ended.id, ended) for ended in events.ended)


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@contextlib.asynccontextmanager
async def running(folder, speculation=None):
    rig = Rig(folder, speculation)
    try:
        yield rig
    finally:
        rig.task.cancel()
        rig.manager.close()


def run(folder, scenario, speculation=None):
    async def main():
        async with running(folder, speculation) as rig:
            await scenario(rig)

    asyncio.run(main())


def test_each_row_follows_its_own_grammar_and_compiled_grammars_are_kept(folder, tokenizer, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    texts = ["yes, it is", "no", "perhaps not"]

    async def scenario(rig):
        before = set(psutil.Process().children())
        await rig.end_of(rig.start(None, max_tokens=3))
        assert set(psutil.Process().children()) == before  # nothing starts until a grammar comes
        helpers = []
        for _ in range(2):
            ids = {rig.start(f'start: "{text}"'): text for text in texts * 20}
            for id, text in ids.items():
                assert (await rig.end_of(id)).reason is EndReason.STOP
                assert tokenizer.decode(rig.tokens[id]) == text
            helpers.append(rig.helpers_of('start: "no"'))
        assert helpers[0] == helpers[1]
        assert len(helpers[0]) == 2
        assert not any("torch" in region.path for region in psutil.Process(helpers[0][0]).memory_maps())

    run(folder, scenario)


def test_a_grammar_that_crashes_its_compiler_or_is_over_budget_fails_alone(folder, monkeypatch):
    monkeypatch.setattr(manager, "_FULL_COMPILE", manager.HelperBudget(0.4, 256 << 20))

    async def scenario(rig):
        sound = rig.start("start: /[0-9]+/")
        crashing = rig.start(f"start: %json {json.dumps(chain_of_definitions(5000))}")
        for id in (crashing, rig.start(f"start: /{'a?' * 30_000}b/")):
            ended = await rig.end_of(id)
            assert (ended.reason, "cannot be compiled within" in ended.message) == (EndReason.FAILED, True)
        assert rig.tokens[sound]
        assert sound not in rig.ended

    run(folder, scenario)


def test_sequences_of_a_slow_grammar_sit_out_steps_and_still_follow_it(folder, tokenizer, monkeypatch):
    monkeypatch.setattr(manager, "_SLOW_MASK_S", 0.0)

    async def scenario(rig):
        slow = rig.start(DIGITS)
        await rig.until(lambda: rig.tokens[slow])
        (pid,) = rig.helpers_of(DIGITS)
        os.kill(pid, signal.SIGSTOP)
        assert (await rig.end_of(rig.start(None, max_tokens=50))).reason is EndReason.LENGTH
        assert slow not in rig.ended
        os.kill(pid, signal.SIGCONT)
        assert (await rig.end_of(slow)).reason is EndReason.STOP
        assert tokenizer.decode(rig.tokens[slow]) == "0" * 40

    run(folder, scenario)


@pytest.mark.parametrize("is_slow", [False, True])
def test_only_a_quick_grammar_follows_drafts_and_a_slow_one_soon_gets_none(
    folder, tokenizer, monkeypatch, is_slow
):
    monkeypatch.setattr(manager, "_SLOW_MASK_S", 0.0 if is_slow else 9.0)

    async def scenario(rig):
        id = rig.start("start: /[0-9]{100}x/")
        assert (await rig.end_of(id)).reason is EndReason.STOP
        assert tokenizer.decode(rig.tokens[id]) == "0" * 100 + "x"
        if is_slow:
            assert rig.lane.accepted_tokens == 0 < rig.lane.drafted_tokens < 20
        else:
            assert rig.lane.accepted_tokens > 50

    run(folder, scenario, AUTO_SPECULATION)


@pytest.mark.slow
def test_a_grammar_whose_masks_have_become_quick_joins_every_step_again(folder, monkeypatch):
    monkeypatch.setattr(manager, "_SLOW_MASK_S", 0.0)

    async def scenario(rig):
        for _ in range(4):
            last = rig.start("start: /[0-9]+/")
            await rig.until(lambda last=last: rig.tokens[last])
        monkeypatch.setattr(manager, "_SLOW_MASK_S", 1.0)
        await rig.end_of(rig.start(None, max_tokens=50))
        before = len(rig.tokens[last])
        await rig.end_of(rig.start(None, max_tokens=50))
        assert len(rig.tokens[last]) - before >= 50

    run(folder, scenario)


@pytest.mark.parametrize(
    "victim",
    ["helper", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fork server", "frozen helper"))],
)
def test_a_lost_helper_returns_its_sequences_to_the_router(folder, tokenizer, monkeypatch, victim):
    monkeypatch.setattr(manager, "_STEP_WALL_S", 0.5 if victim == "frozen helper" else 60)
    grammar = "start: /[0-9]{300}/"

    async def scenario(rig):
        first = rig.start(grammar)
        await rig.until(lambda: len(rig.tokens[first]) > 3)
        helper = psutil.Process(*rig.helpers_of(grammar))
        target = helper.parent() if victim == "fork server" else helper
        target.send_signal(signal.SIGSTOP if victim == "frozen helper" else signal.SIGKILL)
        assert (await rig.end_of(first)).reason is EndReason.CANCELLED
        monkeypatch.setattr(manager, "_STEP_WALL_S", 60)
        second = rig.start(grammar, rig.tokens[first])
        assert (await rig.end_of(second)).reason is EndReason.STOP
        assert tokenizer.decode(rig.tokens[first] + rig.tokens[second]) == "0" * 300

    run(folder, scenario)


@pytest.mark.slow
def test_a_mask_over_the_full_budget_fails_only_its_sequence(folder, monkeypatch):
    monkeypatch.setattr(manager, "_STEP_CPU_S", 0.02)
    monkeypatch.setattr(manager, "_FULL_MASK", manager.HelperBudget(0.02, 256 << 20))
    grammar = f"start: /[0-9]{{20}}{'a?' * 3000}b/"

    async def scenario(rig):
        sound, emitted = rig.start("start: /[0-9]+/"), []
        while (ended := await rig.end_of(rig.start(grammar, emitted))).reason is EndReason.CANCELLED:
            emitted += rig.tokens[ended.id]
        assert (ended.reason, "allows next takes more" in ended.message) == (EndReason.FAILED, True)
        assert sound not in rig.ended

    run(folder, scenario)


def test_grammars_beyond_the_limit_wait_for_a_helper(folder, tokenizer, monkeypatch):
    monkeypatch.setattr(manager, "_MAX_GRAMMARS_IN_USE", 2)

    async def scenario(rig):
        endless = [rig.start(f"start: /[0-{last}]+/") for last in "899"]
        left, *waiting = (rig.start(f'start: "{number}"') for number in range(4))
        await rig.until(lambda: all(len(rig.tokens[id]) > 20 for id in endless))
        assert (len(rig.manager._shards), rig.ended) == (2, {})
        for id in (left, endless[0]):
            rig.intake.end(id, EndReason.CANCELLED)
        await rig.until(lambda: rig.ended.keys() >= set(waiting))
        assert [tokenizer.decode(rig.tokens[id]) for id in (left, *waiting)] == ["", "1", "2", "3"]

    run(folder, scenario)


@pytest.mark.parametrize(
    ("ordinary_bytes", "reason"), [(1 << 30, EndReason.CANCELLED), (0, EndReason.FAILED)]
)
def test_when_helpers_lack_memory_only_a_large_grammar_is_blamed(folder, monkeypatch, ordinary_bytes, reason):
    monkeypatch.setattr(manager, "_ORDINARY_HELPER_BYTES", ordinary_bytes)

    async def scenario(rig):
        id = rig.start("start: /[0-9]+/")
        await rig.until(lambda: rig.tokens[id])
        monkeypatch.setattr(manager, "_ALL_HELPERS_BYTES", 0)
        assert (await rig.end_of(id)).reason is reason

    run(folder, scenario)


def test_a_helper_that_has_gone_leaves_no_descriptor_for_the_garbage_collector(folder, monkeypatch):
    monkeypatch.setattr(manager, "_MAX_IDLE_HELPERS", 1)

    async def scenario(rig):
        counts = []
        for number in range(20):
            await rig.end_of(rig.start(f'start: "{number}"'))
            counts.append(psutil.Process().num_fds())
        assert counts[-1] - counts[2] <= 6  # a spare and a helper that is closing

    gc.disable()
    try:
        run(folder, scenario)
    finally:
        gc.enable()


def test_compiling_stops_when_its_sequence_is_cancelled(folder):
    async def scenario(rig):
        await rig.end_of(rig.start('start: "a"'))
        server = psutil.Process(*rig.helpers_of('start: "a"')).parent()
        id = rig.start(f"start: /{'a?' * 30_000}b/")

        def costly():
            with contextlib.suppress(psutil.NoSuchProcess):
                return [helper for helper in server.children() if helper.nice() > server.nice()]

        await rig.until(costly)
        (helper,) = costly()
        rig.intake.end(id, EndReason.CANCELLED)
        await asyncio.to_thread(helper.wait, 5)
        assert list(rig.manager._shards) == ['start: "a"']

    run(folder, scenario)
