import random
from dataclasses import replace

import pytest
import torch

from kvrelay_core.kv_cache.layout import SlidingWindow
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import Admission, Chunk, SchedulerOutput, StepShape, TableUpdate
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.runner.inputs import StepInputs
from kvrelay_kernels.mode import KernelMode
from testing.triton_targets import compile_for_cards

PAGE_SIZE = 16
LIMITS = EngineLimits(9000, max_num_seqs=7, max_step_tokens=1400, max_chunks=3, page_size=PAGE_SIZE)


def admit(inputs, rng):
    """Returns each row's length, next token and pages."""
    rows = {}
    for row, length in enumerate([0, 15, 16, 8300, 100, 31, 1]):
        rows[row] = (length, rng.randrange(1000), rng.choices(range(1, 1 << 20), k=563))
    params = SamplingParams(max_tokens=1)
    inputs.update_rows(
        SchedulerOutput(
            admissions=[
                Admission(r, [token] * (n + 1), 1, n, params, 0) for r, (n, token, _) in rows.items()
            ],
            table_updates=[TableUpdate(row, 0, pages) for row, (_, _, pages) in rows.items()],
        )
    )
    return rows


@pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.FAST])
def test_batches_follow_the_rows_from_step_to_step(device, mode):
    rng = random.Random(0)
    inputs = StepInputs(LIMITS, EngineHardware(device, torch.float32, mode))
    rows = admit(inputs, rng)
    for decodes, chunk_sizes, padding in [([3, 1], {0: 600, 4: 2}, 700), ([0, 2, 1], {}, 1), ([], {5: 1}, 0)]:
        chunks = [Chunk(row, 0, rng.choices(range(1000), k=size), True) for row, size in chunk_sizes.items()]
        runs = [(row, [rows[row][1]]) for row in decodes] + [(chunk.row, chunk.token_ids) for chunk in chunks]
        token_ids, positions, slots, ends = [], [], [], []
        for row, run in runs:
            length, _, pages = rows[row]
            token_ids += run
            positions += range(length, length + len(run))
            slots += [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in positions[-len(run) :]]
            ends.append(len(token_ids))
            rows[row] = (length + len(run), rng.randrange(1000), pages)

        inputs.send(decodes, chunks)
        batch = inputs.gather(StepShape(len(token_ids) + padding, has_chunks=bool(chunks)))
        inputs.keep_drawn(torch.tensor([rows[row][1] for row, _ in runs], dtype=torch.int32, device=device))

        num_idle = len(batch.seq_lens) - len(runs)
        assert batch.counts.tolist() == [len(decodes), len(runs)]
        assert batch.token_ids.tolist() == token_ids + [0] * padding
        assert batch.positions.tolist() == positions + [0] * padding
        assert batch.slots.tolist() == slots + [0] * padding
        assert batch.query_starts.tolist() == [0, *ends] + ends[-1:] * num_idle
        assert batch.seq_lens.tolist() == [rows[row][0] for row, _ in runs] + [0] * num_idle
        assert inputs.last_indices[: len(runs)].tolist() == [end - 1 for end in ends]
        for table, (row, _) in zip(batch.page_tables.tolist(), runs, strict=False):
            pages = rows[row][2][: -(-rows[row][0] // PAGE_SIZE) + 1]  # a head's drafts may reach the next
            assert table[: len(pages)] == pages


@pytest.mark.parametrize("tables", [range(1), range(1, 3)], ids=["alone", "beside full attention"])
@pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.FAST])
def test_entries_before_a_window_repeat_its_first_page(device, mode, tables):
    limits = replace(LIMITS, window=SlidingWindow(20, tables))
    inputs = StepInputs(limits, EngineHardware(device, torch.float32, mode))
    plan = SchedulerOutput()
    for row, length in enumerate([70, 3]):
        plan.admissions.append(Admission(row, [1] * 99, 1, length, SamplingParams(max_tokens=1), 0))
        for table in range(tables.stop):
            first = 100 * table + 10 * row
            plan.table_updates.append(TableUpdate(row, 0, range(first, first + 6), table))
    inputs.update_rows(plan)
    inputs.send([1], [Chunk(0, 70, [1] * 12, True)])
    batch = inputs.gather(StepShape(16, has_chunks=True))
    for table in range(tables.stop):
        own, first = batch.of_table(table), 100 * table
        pages = [2, 2, 2, 3, 4, 5] if table in tables else range(6)
        assert own.page_tables[1, :6].tolist() == [first + page for page in pages]
        assert own.page_tables[0, 0] == first + 10
        slots = [(first + 10) * PAGE_SIZE + 3, *(first * PAGE_SIZE + at for at in range(70, 82)), 0, 0, 0]
        assert own.slots.tolist() == slots


def launch_a_step():
    inputs = StepInputs(LIMITS, EngineHardware(torch.device("cpu"), torch.float32, KernelMode.FAST))
    admit(inputs, random.Random(0))
    for num_tokens in (1, 16, 37):
        inputs.gather(StepShape(num_tokens, has_chunks=True))
        inputs.keep_drawn(inputs.last_indices[1:3])


def test_there_are_two_kernels_and_they_compile_for_every_card():
    assert {len(kernels) for kernels in compile_for_cards(launch_a_step).values()} == {2}
