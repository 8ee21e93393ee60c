"""The dry run over a few layers, with the kernels that a GPU would get."""

import pytest
import torch
import triton

from kvrelay_core.config import AUTO_SPECULATION, EngineConfig, ModelSource, Speculation
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.cache_memory import CacheMemory
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import choose_limits
from kvrelay_engine.models import load_model, read_model_config
from kvrelay_engine.runner.model_runner import ModelRunner
from kvrelay_engine.runner.speculation import draft_model_for
from kvrelay_engine.runner.warm_up import launch_every_variant
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import FAMILIES
from testing.eagle3 import write_head
from testing.mtp import add_mtp
from testing.quantised import quantise
from testing.triton_targets import call_for_card

NUM_LAYERS = 8
QUICK = ("qwen3_next", "deepseek_v3")


def list_variants(folder, speculation):
    """The representative layers, the variants that they launch, and those that all layers do."""
    source = ModelSource(str(folder), folder, "")
    hardware = EngineHardware(torch.device("cpu"), torch.bfloat16, KernelMode.FAST)
    config = EngineConfig(max_num_seqs=8, max_num_batched_tokens=64, page_size=16, speculate=speculation)
    limits, allocator = choose_limits(config, hardware, 256), Allocator(hardware.device)
    model = load_model(
        source,
        read_model_config(source),
        allocator,
        dtype=hardware.dtype,
        mode=hardware.mode,
        max_positions=limits.max_positions,
        draft_model=draft_model_for(speculation),
    )
    runner = ModelRunner(model, limits, hardware, None, Mesh())
    runner.memory = CacheMemory(model.cache_specs, 2, 1, limits, allocator)

    def launched(layers):
        variants = set()
        # A hook that returns True stops the compile, and the launch with it.
        triton.knobs.runtime.jit_cache_hook = lambda fn, key, **_: not variants.add((fn.name, key))
        with torch.inference_mode(), model.model.only_layers(layers):
            launch_every_variant(runner, limits, hardware, model.variant_token_counts())
        return variants

    few = model.representative_layers()
    return few, launched(few), launched(range(NUM_LAYERS))


def list_variants_of_each(cases):
    # This fills empty tensors with the largest integer, so an index that no kernel wrote is an error.
    torch.use_deterministic_algorithms(True)
    # Triton describes each launch for its hook in JSON, which cannot hold an Activation.
    triton.runtime.jit.serialize_specialization_data = lambda *_: ""
    return {name: list_variants(*case) for name, case in cases.items()}


def representative_layers(cases):
    """Checks that they launch exactly what the whole model does."""
    results = call_for_card(list_variants_of_each, cases)
    for name, (few, theirs, every) in results.items():
        assert len(few) < NUM_LAYERS, name
        assert every, name
        assert theirs == every, name
    return {name: few for name, (few, _, _) in results.items()}


@pytest.mark.slow
def test_a_few_layers_launch_every_variant_where_layers_differ(checkpoint, tmp_path):
    folders = {family: checkpoint(family, num_hidden_layers=NUM_LAYERS) for family in ("qwen3", *QUICK)}
    folders["windows"] = checkpoint(
        "qwen3", num_hidden_layers=NUM_LAYERS, use_sliding_window=True, sliding_window=24, max_window_layers=5
    )
    folders["mixed"], _ = quantise(folders["qwen3"], tmp_path, "w4a16", keep=r"layers\.4\.")
    assert representative_layers({name: (folder, AUTO_SPECULATION) for name, folder in folders.items()}) == {
        "qwen3": [0, 1, 7],
        "qwen3_next": [0, 1, 2, 3, 4, 7],
        "deepseek_v3": [0, 1, 2, 7],
        "windows": [0, 1, 4, 5, 6, 7],
        "mixed": [0, 1, 3, 4, 5, 7],
    }


@pytest.mark.slow
def test_a_few_layers_launch_every_variant_of_each_family_and_head(checkpoint, tmp_path):
    folders = {family: checkpoint(family, num_hidden_layers=NUM_LAYERS) for family in FAMILIES}
    cases = {family: (folder, AUTO_SPECULATION) for family, folder in folders.items() if family not in QUICK}
    for family in QUICK:
        cases[f"{family} with MTP"] = add_mtp(folders[family], tmp_path / family), Speculation("mtp", 2)
    head = write_head(folders["llama"], tmp_path / "head")
    cases["EAGLE-3"] = folders["llama"], Speculation("eagle3", 2, head=str(head))
    assert representative_layers(cases).keys() == cases.keys()
