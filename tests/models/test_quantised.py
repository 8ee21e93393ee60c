"""Each quantised format gives the logits of its dequantised twin."""

import pytest
import torch

from tests.support.checkpoints import random_prompt
from tests.support.meshes import on_ranks
from tests.support.model_steps import Steps, load
from tests.support.quantised import FORMATS, quantise


def assert_like_twin(quantised, twin, tensor_parallel_size=1, **options):
    prompts = [random_prompt(20), random_prompt(3)]
    results = on_ranks(
        lambda mesh: Steps(load(quantised, mesh=mesh, **options), prompts, mesh=mesh).run([17, 1], 3),
        tensor_parallel_size=tensor_parallel_size,
    )
    for prompt, logits in zip(prompts, results[-1], strict=True):
        torch.testing.assert_close(logits, twin.logits(prompt), atol=3e-4, rtol=0)


@pytest.mark.parametrize("format_name", FORMATS)
def test_formats_match_their_twins_whole_and_sharded(checkpoint, oracle, tmp_path, format_name):
    """A quarter of the 160 feed-forward features cuts groups and tiles, and 48 divides no dimension."""
    quantised, twin = quantise(checkpoint("yarn"), tmp_path, format_name, size=48, keep=r"0\.mlp\.down_proj")
    assert_like_twin(quantised, oracle(twin))
    assert_like_twin(quantised, oracle(twin), tensor_parallel_size=4)
