"""MiniMax-M2 at its published widths, with fewer experts."""

import pytest

from testing.quantised import quantise
from tests.engine.models import wide
from tests.engine.speculation.test_gpu import watch_compiler
from tests.engine.test_quantised_gpu import RoundingOracle

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    fields = wide.widths_of("MiniMax-M2") | {"num_local_experts": 12, "num_experts_per_tok": 8}
    return wide.write(tmp_path_factory.mktemp("minimax"), "minimax_m2", fields)


def test_logprobs_are_about_as_close_as_transformers_own(plain, monkeypatch):
    engine, compiled = wide.start(plain), watch_compiler(monkeypatch)
    assert max(wide.error_ratios(engine, plain)) < 1.5
    assert compiled == []


def test_logprobs_in_fp8_are_within_twice_the_error_of_transformers(plain, tmp_path, monkeypatch):
    folder, twin = quantise(plain, tmp_path, "fp8", size=128, device="cuda")
    engine, compiled = wide.start(folder), watch_compiler(monkeypatch)
    assert max(wide.error_ratios(engine, twin, RoundingOracle)) < 2
    assert compiled == []
