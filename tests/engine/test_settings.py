import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_core.scheduler.output import StepShape
from kvrelay_engine import hardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.runner.shapes import Padding
from kvrelay_engine.startup import start_engine

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")


def start(folder, device="cpu", **settings):
    return start_engine(ModelSource("tiny", folder, ""), EngineConfig(device=device, **settings))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"max_model_len": 2049}, "--max-model-len is 2049, but the model's context is 2048"),
        ({"max_num_seqs": 64, "max_num_batched_tokens": 32}, "exceeds --max-num-batched-tokens"),
        ({"kv_cache_bytes": 100}, "Raise --kv-cache-size"),
        ({"kv_cache_bytes": 1 << 50}, "Lower --kv-cache-size"),
    ],
)
def test_impossible_settings_are_refused_with_the_remedy(checkpoint, settings, remedy):
    with pytest.raises(StartupError, match=remedy):
        start(checkpoint(), **settings)


def test_one_batch_limit_bends_the_default_of_the_other(checkpoint):
    assert start(checkpoint(), max_num_batched_tokens=8).limits.max_num_seqs == 8
    assert start(checkpoint(), max_num_seqs=600).limits.max_step_tokens == 600


def test_the_pool_has_the_size_that_was_asked_for(checkpoint):
    engine = start(checkpoint(), kv_cache_bytes=1 << 20, page_size=32)
    assert engine.layout.capacity_tokens(engine.limits.max_model_len) == (1 << 20) // (2 * 2 * 2 * 16 * 4)
    assert engine.pools[0][1:].nbytes == 1 << 20


def test_the_default_pool_leaves_room_within_a_containers_memory(checkpoint):
    engine = start_engine(ModelSource("tiny", checkpoint(), ""), EngineConfig("cpu"), host_bytes=64 << 20)
    assert engine.pools[0][1:].nbytes == 16 << 20


@without_gpu
def test_a_gpu_that_torch_cannot_use_stops_start_up(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "_NVIDIA_DEVICE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(StartupError, match=r"The GPU cannot be used.*--device cpu"):
        start(checkpoint(), device="auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not start(checkpoint(), device="auto").hardware.is_gpu


def test_every_small_step_is_padded_to_a_captured_shape():
    padding = Padding(EngineLimits(4096, max_num_seqs=300, max_step_tokens=3000, max_chunks=64, page_size=64))
    for has_chunks, largest in ((False, 300), (True, 2048)):
        for num_tokens in range(1, largest + 1):
            padded = padding.pad(StepShape(num_tokens, has_chunks))
            assert padded in padding.shapes
            assert padded.has_chunks == has_chunks
            assert num_tokens <= padded.num_tokens < num_tokens + 128
    assert padding.pad(StepShape(2049, True)) == StepShape(2049, True)
