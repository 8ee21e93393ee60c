"""Layouts that do not fit the model or the device."""

import pytest

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.models import read_model_config
from kvrelay_engine.parallel_checks import check_layout


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (EngineConfig(expert_parallel=True), "has no experts"),
        (EngineConfig(context_parallel_size=8, page_size=64), "at least 128 tokens .* raise --block-size"),
        (EngineConfig(context_parallel_size=32), "at least 512 tokens .* Lower it.$"),
    ],
)
def test_it_is_refused_with_the_remedy(checkpoint, config, reason):
    with pytest.raises(StartupError, match=reason):
        check_layout(config, read_model_config(ModelSource("tiny", checkpoint(), "")), on_gpu=True)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "deepseek_v3", "qwen3_5_moe"])
def test_the_largest_context_size_gets_pages_that_suit_it(checkpoint, family):
    config = EngineConfig(context_parallel_size=16, expert_parallel=True)
    check_layout(config, read_model_config(ModelSource("tiny", checkpoint(family), "")), on_gpu=True)
    assert config.choose_page_size(on_gpu=True) == 256
