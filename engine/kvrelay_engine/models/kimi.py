"""Kimi K2 (arXiv 2507.20534) is DeepSeek-V3 with other sizes. K2.5 puts a vision tower before it."""

from kvrelay_engine.models import deepseek
from kvrelay_engine.models.causal_lm import Family
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.deepseek import DeepseekConfig, DeepseekDecoderLayer


class KimiK25Config(DeepseekConfig):
    def __init__(self, hf: HfConfig) -> None:
        super().__init__(hf, sparse=False)
        self.unused_modules += ("vision_tower", "mm_projector", "model.vision_tower", "model.mm_projector")


_K2 = deepseek.FAMILIES["deepseek_v3"]

FAMILIES = {
    "kimi_k2": _K2,
    "kimi_k25": Family(
        "KimiK25ForConditionalGeneration",
        _K2.defaults,
        KimiK25Config,
        DeepseekDecoderLayer,
        aliases=("Kimi_K25ForConditionalGeneration",),
    ),
}
