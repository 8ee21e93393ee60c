import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.models import load_model, read_model_config
from kvrelay_engine.weights import WeightLoader, WeightShard
from kvrelay_kernels.mode import KernelMode
from testing import REPOSITORY
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load
from testing.oracle import Oracle

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture
def rewritten(checkpoint, tmp_path):
    """A copy of a checkpoint in one file, after `edit` has changed its dict of tensors."""

    def rewrite(family, edit):
        tensors = {}
        for shard in checkpoint(family).glob("*.safetensors"):
            tensors |= load_file(shard)
        edit(tensors)
        save_file(tensors, tmp_path / "model.safetensors")
        shutil.copy(checkpoint(family) / "config.json", tmp_path)
        return tmp_path

    return rewrite


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"num_hidden_layers": 1}, "Unexpected: model.layers.1"),
        ({"num_hidden_layers": 3}, "Missing: model.layers.2"),
        ({"intermediate_size": 10**12}, "Misshapen: model.layers.0.mlp.gate_proj.weight"),
    ],
)
def test_weights_must_match_the_config(checkpoint, overrides, named):
    with pytest.raises(StartupError, match=named):
        load(checkpoint("llama"), **overrides)


def test_loading_and_running_on_cpu_imports_nothing_slow(checkpoint):
    program = """
import pathlib, sys
from testing.model_steps import Steps, load
Steps(load(pathlib.Path(sys.argv[1])), [[5, 6, 7]]).run([2])
print([name for name in ("transformers", "torch._dynamo", "triton", "sympy") if name in sys.modules])
"""
    command = [sys.executable, "-c", program, checkpoint("qwen3")]
    assert subprocess.check_output(command, cwd=REPOSITORY, text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop(HEAD), f"Missing: {HEAD}"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.zeros(512)}), "Unexpected: lm_head.bias"),
        (lambda tensors: tensors.update({HEAD: tensors[HEAD].to(torch.float8_e4m3fn)}), "F8_E4M3"),
    ],
)
def test_every_tensor_is_accounted_for(rewritten, edit, named):
    with pytest.raises(StartupError, match=named):
        load(rewritten("llama", edit))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("v_head.summary.weight", torch.float32),
        ("score.weight", torch.bfloat16),
        ("model.vision_tower.blocks.0.mask", torch.bool),
        ("model.mm_projector.0.weight", torch.int8),
        ("vision_model.vision_adapter.fc1.weight", torch.float32),
        ("model.regression_head.weight", torch.float32),
        ("model.layers.0.mlp.down_proj._extra_state", torch.uint8),
    ],
)
def test_a_leftover_tensor_is_logged_and_changes_nothing(checkpoint, oracle, rewritten, caplog, name, dtype):
    folder = rewritten("llama", lambda tensors: tensors.update({name: torch.ones(1, 64, dtype=dtype)}))
    prompt = random_prompt(9)
    (logits,) = Steps(load(folder), [prompt]).run([9])
    torch.testing.assert_close(logits, oracle(checkpoint("llama")).logits(prompt), atol=2e-4, rtol=0)
    assert caplog.text.count(name) == 1


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.mlp.down_proj.bias",
        "model.embed_layernorm.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight",
        "final_logits_bias",
        "lm_head.bias",
        "model.lm_head.weight",
    ],
)
def test_an_unread_tensor_that_would_change_the_answer_is_refused(rewritten, name):
    with pytest.raises(StartupError, match=f"Unexpected: {name}"):
        load(rewritten("llama", lambda tensors: tensors.update({name: torch.ones(64)})))


def test_weights_that_do_not_fit_are_refused_with_a_remedy(checkpoint):
    class FullAllocator(Allocator):
        def empty(self, name, shape, dtype):
            return super().empty(name, (1 << 60,), torch.uint8)

    source, allocator = ModelSource("tiny", checkpoint(), ""), FullAllocator(torch.device("cpu"))
    with pytest.raises(StartupError, match=r"do not fit in the free memory of cpu.*narrower --dtype"):
        load_model(
            source,
            read_model_config(source),
            allocator,
            dtype=torch.float32,
            mode=KernelMode.REFERENCE,
            max_positions=8,
        )


def test_an_index_beside_a_single_file_counts_only_if_it_lists_that_file(checkpoint, rewritten):
    digest, moved = load(checkpoint("llama")).weights_digest, {}
    folder = rewritten("llama", lambda tensors: moved.update({NORM: tensors.pop(NORM)}))
    save_file(moved, folder / "model_mtp.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {HEAD: "model.safetensors", NORM: "model_mtp.safetensors"}}))
    assert load(folder).weights_digest == digest
    index.write_text(json.dumps({"weight_map": {HEAD: "deleted.safetensors", NORM: "model_mtp.safetensors"}}))
    with pytest.raises(StartupError, match=f"Missing: {NORM}"):
        load(folder)


def test_pickled_weights_are_not_read(checkpoint, tmp_path):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    torch.save(load_file(checkpoint("llama") / "model.safetensors"), tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="Pickled"):
        load(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    ],
)
def test_a_damaged_shard_is_named(checkpoint, tmp_path, damage):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][NORM]
    damage(folder / shard)
    with pytest.raises(StartupError, match=shard):
        load(folder)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    ],
    ids=["both", "unequal", "only the head", "stored frequencies"],
)
def test_tied_checkpoints_load_as_in_transformers(rewritten, edit):
    folder, prompt = rewritten("llama3", edit), random_prompt(20)
    (logits,) = Steps(load(folder), [prompt]).run([20])
    torch.testing.assert_close(logits, Oracle(folder).logits(prompt), atol=2e-4, rtol=0)


def test_the_digest_follows_the_weights_and_not_their_sharding_or_serving_dtype(checkpoint, rewritten):
    digest = load(checkpoint("qwen3")).weights_digest
    assert load(rewritten("qwen3", lambda tensors: None), dtype=torch.bfloat16).weights_digest == digest
    assert load(rewritten("qwen3", lambda tensors: tensors[NORM][-1:].add_(1e-6))).weights_digest != digest


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tensors_of_several_chunks_arrive_whole(tmp_path, dtype):
    stored = {"large": torch.randn(9001, 1001).bfloat16(), "small": torch.randn(3, 1001).bfloat16()}
    save_file(stored, tmp_path / "model.safetensors")
    loader = WeightLoader(tmp_path, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    stacked = torch.empty(9004, 1001, dtype=dtype, device=loader.device)
    loader.copy(stacked, WeightShard("small", (3, 1001)), WeightShard("large", (9001, 1001)))
    loader.load()
    assert torch.equal(stacked.cpu(), torch.cat([stored["small"], stored["large"]]).to(dtype))


@pytest.mark.parametrize(
    "layout",
    [{"tensor_parallel_size": 4}, {"pipeline_parallel_size": 2, "data_parallel_size": 2}],
    ids=["tensor", "pipeline and data"],
)
def test_every_rank_of_every_layout_has_the_same_digest(checkpoint, layout):
    folder = checkpoint("qwen3")
    assert set(on_ranks(lambda mesh: load(folder, mesh=mesh).weights_digest, **layout)) == {
        load(folder).weights_digest
    }


@pytest.mark.parametrize("num_ranks", [1, 4])
def test_a_rank_reads_its_own_rows_and_its_share_of_the_rest(tmp_path, monkeypatch, num_ranks):
    stored = {f"layer{index}": torch.randn(400, 50) for index in range(8)}
    save_file(stored, tmp_path / "model.safetensors")
    counts, plain_read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(count := plain_read(*args)) or count)

    def load_share(mesh):
        loader, rows = WeightLoader(tmp_path, torch.device("cpu")), mesh.tensor.share(400, "rows")
        held = torch.empty(len(stored) * len(rows), 50)
        loader.copy(held, *(WeightShard(name, (400, 50), (rows,)) for name in stored))
        loader.load(mesh.world)
        assert torch.equal(held, torch.cat([tensor[rows] for tensor in stored.values()]))

    on_ranks(load_share, tensor_parallel_size=num_ranks)
    # Together the ranks load everything once and hash it once. A lone rank hashes as it loads.
    assert sum(counts) == sum(tensor.nbytes for tensor in stored.values()) * min(num_ranks, 2)


@pytest.mark.parametrize(
    "index",
    [
        (1,),
        (range(1, 3),),
        (2, range(700, 2300)),
        (range(3), range(5, 9)),
        (1, range(2400), range(1, 2)),
        (range(0),),
    ],
    ids=str,
)
def test_any_shard_arrives_and_leaves_the_digest_alone(tmp_path, index):
    stored = torch.randn(3, 2400, 1001).bfloat16()
    save_file({"first": torch.ones(3), "large": stored}, tmp_path / "model.safetensors")
    loader, idle = (WeightLoader(tmp_path, torch.device("cpu")) for _ in range(2))
    shard = WeightShard("large", stored.shape, index)
    loader.copy(held := torch.empty(shard.held_shape), shard)
    assert loader.load() == idle.load()
    slices = tuple(part if isinstance(part, int) else slice(part.start, part.stop) for part in index)
    assert torch.equal(held, stored[slices].float())


@pytest.mark.gpu
def test_loading_waits_for_work_queued_on_the_caller_s_stream(tmp_path):
    stored = torch.randn(512, 64).bfloat16()
    save_file({"head": stored}, tmp_path / "model.safetensors")
    with torch.cuda.stream(torch.cuda.Stream()):
        loader = WeightLoader(tmp_path, torch.device("cuda"))
        head = torch.zeros(512, 64, dtype=torch.bfloat16, device="cuda")
        loader.copy(head, WeightShard("head", (512, 64)))
        torch.cuda._sleep(2_000_000_000)
        head.zero_()  # like a late write to a freed tensor whose memory the head was given
        loader.load()
        assert torch.equal(head.cpu(), stored)
