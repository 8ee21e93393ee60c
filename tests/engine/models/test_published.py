"""A rank of each published model finds every tensor that it needs, and accounts for all the others."""

import math

import pytest
import torch
import yaml

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.distributed.mesh import connect_mesh
from kvrelay_engine.models import load_model, read_model_config
from kvrelay_engine.models.mtp import MultiTokenPredictor
from kvrelay_engine.parallel_checks import check_layout
from kvrelay_engine.weights import loader
from kvrelay_kernels.mode import KernelMode
from testing import REPOSITORY
from testing.published import PUBLISHED, write_hollow

EXAMPLES = REPOSITORY / "helm/examples"
IN_CI = {
    "DeepSeek-V3": "deepseek-two-nodes",
    "DeepSeek-R1-w4a16": "deepseek-4-bit",
    "GLM-5-FP8": "glm-speculation",
    "Qwen3-Next-80B": "qwen3-next-experts",
}


def layout_of(example):
    values = yaml.safe_load((EXAMPLES / f"{example}.yaml").read_text())
    options = (values.get("workers") or values["colocated"])["options"]
    return EngineConfig(
        tensor_parallel_size=options.get("tensor-parallel-size", 1),
        context_parallel_size=options.get("decode-context-parallel-size", 1),
        data_parallel_size=options.get("data-parallel-size", 1),
        expert_parallel=options.get("enable-expert-parallel", False),
        pipeline_parallel_size=options.get("pipeline-parallel-size", 1),
        pipeline_layers=tuple(options.get("pipeline-layers", ())) or None,
    )


@pytest.fixture
def stored_bytes_of(monkeypatch):
    """Builds a rank's model with no memory behind it. Returns how much of the checkpoint it would read."""
    sizes = []

    def count(stored, copies, conversions, device, world):
        shards = [copy.shard for copy in copies] + [shard for each in conversions for shard in each.shards]
        sizes.append(sum(math.prod(shard.held_shape) * stored[shard.name].dtype.itemsize for shard in shards))

    def build(folder, layout, rank, *, with_mtp=False):
        source = ModelSource(folder.name, folder, digest="")
        shape = read_model_config(source)
        check_layout(layout, shape, on_gpu=True)
        load_model(
            source,
            shape,
            Allocator(torch.device("meta")),
            dtype=shape.dtype,
            mode=KernelMode.REFERENCE,
            max_positions=shape.max_model_len,
            mesh=connect_mesh(layout, rank, connect=lambda *_: None),
            draft_model=MultiTokenPredictor if with_mtp else None,
        )
        return sizes.pop()

    monkeypatch.setattr(loader, "stream", count)
    return build


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED]
)
def test_a_rank_reads_about_its_share(stored_bytes_of, tmp_path, name):
    folder = write_hollow(tmp_path, name, num_layers=4)
    layout = layout_of(IN_CI[name]) if name in IN_CI else EngineConfig(tensor_parallel_size=4)
    size_bytes = stored_bytes_of(folder, layout, layout.num_ranks - 1, with_mtp=PUBLISHED[name].has_mtp)
    assert 0.8 < size_bytes * layout.num_ranks / (folder / "model.safetensors").stat().st_size < 1.3


def test_each_stage_of_the_pipeline_example_leaves_room_on_a_12_gib_card(stored_bytes_of, tmp_path):
    folder, layout = write_hollow(tmp_path, "Qwen3.5-27B-GPTQ-Int4"), layout_of("qwen3-5-pipeline")
    sizes_gib = [stored_bytes_of(folder, layout, rank) / 2**30 for rank in range(layout.num_ranks)]
    assert max(sizes_gib) < 9.25, sizes_gib
