"""DeepSeek-V4-Flash as it is published: FP4 experts beside FP8 blocks."""

import pytest

from testing.deepseek_v4 import UNQUANTISED, as_published
from testing.quantised import quantise
from tests.engine.models.test_deepseek_v4_gpu import (
    SHORT_LENGTHS,
    errors_beside_transformers_own,
    write_flash,
)

pytestmark = pytest.mark.gpu


def test_the_published_formats_are_as_close_as_fp8_activations_allow(tmp_path, monkeypatch):
    flash = write_flash(tmp_path / "saved")
    quantised, twin = quantise(flash, tmp_path, "fp8-fp4-experts", size=128, keep=UNQUANTISED, device="cuda")
    folder = as_published(quantised, tmp_path / "published")
    (ratio,) = errors_beside_transformers_own(
        folder, twin, SHORT_LENGTHS, monkeypatch, max_num_batched_tokens=128
    )
    assert ratio < 6
