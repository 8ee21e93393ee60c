"""GLM-5.2 at its published widths, with fewer experts. The second of three layers has no indexer."""

import pytest

from testing.mtp import add_mtp
from testing.quantised import quantise
from tests.engine.models import wide
from tests.engine.speculation.rig import MTP
from tests.engine.speculation.test_gpu import assert_some_accepted, watch_compiler
from tests.engine.test_quantised_gpu import RoundingOracle

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    fields = wide.widths_of("GLM-5.2-FP8") | {"num_hidden_layers": 3, "n_routed_experts": 4}
    return wide.write(tmp_path_factory.mktemp("glm5"), "glm_shared_indexer", fields)


def test_drafts_and_logprobs_are_right_within_rounding(plain, tmp_path, monkeypatch):
    folder = add_mtp(plain, tmp_path, weight_of_layers=None)
    engine, compiled = wide.start(folder, MTP), watch_compiler(monkeypatch)
    wide.assert_drafts_follow_the_paper(engine, folder)
    short, long = wide.error_ratios(engine, plain)
    assert short < 1.5
    assert long < 3  # transformers does not round index keys to FP8
    assert_some_accepted(engine)
    assert compiled == []


def test_logprobs_in_fp8_are_within_twice_the_error_of_transformers(plain, tmp_path, monkeypatch):
    folder, twin = quantise(plain, tmp_path, "fp8", size=128, device="cuda")
    engine, compiled = wide.start(folder), watch_compiler(monkeypatch)
    assert max(wide.error_ratios(engine, twin, RoundingOracle)) < 2
    assert compiled == []
