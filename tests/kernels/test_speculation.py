"""The Triton kernels of speculation against their references, on a GPU or in the interpreter."""

import random
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest
import torch

from kvrelay_core.config import Speculation
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import Admission, Chunk, SchedulerOutput, StepShape, TableUpdate
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.runner.inputs import StepInputs
from kvrelay_engine.runner.speculation import ComputedStep, DraftTarget, Speculator
from kvrelay_engine.sampling import Sampler
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sampling.tables import NO_DRAFT, NO_TOKEN
from testing.sampling import admission, masks_of, random_logits, sampler_for, step
from testing.triton_targets import compile_for_cards

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of infinities

WIDTH, VOCAB_SIZE = 5, 600
LIMITS = EngineLimits(
    9000, 9, max_step_tokens=200, max_chunks=3, page_size=16, speculation=Speculation("ngram", 4)
)
MODES = [KernelMode.REFERENCE, KernelMode.FAST]


def admitted(histories, device, mode):
    hardware = EngineHardware(device, torch.float32, mode)
    inputs = StepInputs(LIMITS, hardware)
    config = SimpleNamespace(residual_size=8, num_layers=1, joined_layers=())
    model = SimpleNamespace(draft_model=None, config=config)
    target = DraftTarget(model, None, inputs, None, None, LIMITS, hardware)
    speculator = Speculator(LIMITS.speculation, target, Mesh())
    admissions = [
        Admission(row, ids, 1, len(ids) - 1, SamplingParams(1), 0) for row, ids in histories.items()
    ]
    tables = [TableUpdate(row, 0, range(1, 560)) for row in histories]
    plan = SchedulerOutput(admissions=admissions, table_updates=tables)
    speculator.prepare(plan)
    inputs.update_rows(plan)
    return inputs, speculator


def likely_to_follow(token_ids):
    """By brute force."""
    for size in range(8, 1, -1):
        for end in range(len(token_ids) - 1, size - 1, -1):
            if token_ids[end - size : end] == token_ids[-size:]:
                return (token_ids[end:] * WIDTH)[: WIDTH - 1]
    return [NO_DRAFT] * (WIDTH - 1)


@pytest.mark.parametrize("mode", MODES)
def test_rows_keep_their_runs_and_draft_from_them(device, mode):
    rng = random.Random(0)
    shapes = {7: (1, 2), 0: (3, 1), 2: (40, 3), 3: (8300, 4), 8: (30, 500), 5: (4096, 60)}  # length, alphabet
    histories = {row: rng.choices(range(size), k=length) for row, (length, size) in shapes.items()}
    inputs, speculator = admitted(histories | {1: [3], 4: [3]}, device, mode)
    held, chunk_length = {row: [NO_DRAFT] * (WIDTH - 1) for row in histories}, 0

    for num_decodes, chunk_size, padding in [(6, 0, 0), (5, 7, 140), (6, 0, 2), (1, 1, 0), (6, 3, 1)]:
        rows = rng.sample(list(histories), num_decodes)
        chunks = [Chunk(1, 0, [9] * chunk_size, True), Chunk(4, 0, [9, 9], False)] if chunk_size else []
        chunk_length += chunk_size
        shape = StepShape(num_decodes * WIDTH + sum(len(c.token_ids) for c in chunks) + padding, bool(chunks))
        inputs.send(rows, chunks, WIDTH)
        batch = inputs.gather(shape, WIDTH)
        indices, end = speculator.place_drafts(batch).tolist(), num_decodes * WIDTH

        draws = [column.tolist() for column in speculator.draws(end + bool(chunks))]
        expected = [
            (WIDTH * seq + depth, row, len(histories[row]) + depth, [NO_TOKEN, *held[row]][depth])
            for seq, row in enumerate(rows)
            for depth in range(WIDTH)
        ] + [(end + chunk_size - 1, 1, chunk_length, NO_TOKEN)] * bool(chunks)
        assert list(zip(*draws, strict=True)) == expected
        assert not any(indices[end + len(chunks) :])
        fed = [[histories[row][-1], *(max(draft, 0) for draft in held[row])] for row in rows]
        assert batch.token_ids[:end].view(-1, WIDTH).tolist() == fed

        runs = [held[row][: rng.randrange(WIDTH) * (held[row][0] >= 0)] for row in rows]
        runs = [[*run, rng.randrange(shapes[row][1])] for row, run in zip(rows, runs, strict=True)]
        emitted = [token for run in runs for token in (run + [NO_TOKEN] * WIDTH)[:WIDTH]] + [77] * bool(
            chunks
        )
        computed = ComputedStep(shape, WIDTH, num_decodes)
        counts = speculator.keep_runs(
            computed, inputs.seq_lens.new_tensor(emitted), num_decodes + bool(chunks)
        )
        assert counts.tolist() == list(map(len, runs))
        for seq, (row, run) in enumerate(zip(rows, runs, strict=True)):
            histories[row] += run
            held[row] = likely_to_follow(histories[row])
            kept = inputs.rows.lengths[row], inputs.rows.last_tokens[row], inputs.last_indices[seq]
            assert list(map(int, kept)) == [len(histories[row]) - 1, run[-1], WIDTH * seq + len(run) - 1]
        assert not chunks or (inputs.rows.lengths[1], inputs.rows.last_tokens[1]) == (chunk_length, 77)
        drafts = speculator.draft(computed)
        torch.zeros(1, device=device).item()  # waits for the device
        assert drafts.tolist() == [held[row] for row in rows]


@pytest.mark.parametrize("mode", MODES)
def test_verifying_gives_what_drawing_one_token_at_a_time_gives(device, mode):
    penalties = {"frequency_penalty": 1.5, "repetition_penalty": 1.2}
    settings = [{"temperature": 0, **penalties}, {"top_k": 3, **penalties}, {"logprobs": 1}]
    settings += [{"temperature": 0, "min_tokens": 3, "stop_token_ids": (5,)}, {"temperature": 0}]
    admissions = [admission(row, seed=row, **own) for row, own in enumerate(settings)]
    rows, logits = list(range(len(settings))), random_logits(1, VOCAB_SIZE, spread=1.0).to(device)
    logits[0, 5] = 7.0  # so that it is drawn again and again, until the penalties tell
    plain = sampler_for(admissions, VOCAB_SIZE)
    steps = [
        step(plain, logits.cpu().expand(len(rows), -1), rows, 1 + index)[0] for index in range(2 * WIDTH)
    ]
    truth = [list(token_ids) for token_ids in zip(*steps, strict=True)]
    sampler = Sampler(len(rows), VOCAB_SIZE, device, mode, max_draws=len(rows) * WIDTH)
    sampler.admit(admissions)

    lengths, draw_rows = [0] * len(rows), [row for row in rows for _ in range(WIDTH)]
    for nums_right in ([4, 1, 2, 4, 4], [3, 4, 0, 0, 4]):
        drafts = [[NO_TOKEN, *truth[row][lengths[row] :][: WIDTH - 1]] for row in rows]
        for row, count in enumerate(nums_right):
            if count < WIDTH - 1:
                drafts[row][1 + count] = 599 if count else NO_DRAFT
        positions = [1 + lengths[row] + depth for row in rows for depth in range(WIDTH)]
        columns = torch.tensor([draw_rows, positions, [*chain(*drafts)]], dtype=torch.int32, device=device)
        masks = masks_of({len(draw_rows) - 2: []}, VOCAB_SIZE)  # the last row's grammar ends in its run
        all_logits = logits.expand(len(draw_rows), -1).contiguous()
        sampled = sampler.sample(all_logits, draw_rows, columns[0], columns[1], masks, columns[2])
        torch.zeros(1, device=device).item()  # waits for the device
        runs, logprobs = sampled.collect()
        counts = [1 + count for count in nums_right[:-1]] + [WIDTH - 2]
        assert runs == [truth[row][lengths[row] :][:count] for row, count in enumerate(counts)]
        assert {row: len(entries) for row, entries in logprobs.items()} == {2: counts[2]}
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]


def launch_steps():
    inputs, speculator = admitted({0: [1, 2]}, torch.device("cpu"), KernelMode.FAST)
    for count in (1, 2, 16):
        step = ComputedStep(StepShape(count * WIDTH, has_chunks=count > 1), WIDTH, count)
        speculator.place_drafts(inputs.batch(step.shape, WIDTH))
        speculator.keep_runs(step, inputs.last_indices[count % 3 :], count)
        speculator.drafter.draft(step)
        speculator.drafter.draft(replace(step, decode_tokens=1))


@pytest.mark.slow
def test_each_kernel_has_one_variant_which_compiles():
    for kernels in compile_for_cards(launch_steps, capabilities=(86, 90)).values():
        assert sorted(kernel.name for kernel in kernels) == [
            "_keep_runs",
            "_look_up",
            "_place_drafts",
            "_scatter",
        ]
