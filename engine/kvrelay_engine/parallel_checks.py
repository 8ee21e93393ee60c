"""Refuses a layout that does not fit the model or the device. The layers check how they are shared out."""

from kvrelay_core.config import MAX_PAGE_SIZE, EngineConfig
from kvrelay_core.errors import StartupError
from kvrelay_engine.models import ModelConfig

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def check_layout(config: EngineConfig, model_config: ModelConfig, *, on_gpu: bool) -> None:
    if config.expert_parallel and not any(map(model_config.hf.fields.get, _EXPERT_COUNTS)):
        raise StartupError(f"{model_config.hf.model_name} has no experts. Drop --enable-expert-parallel.")
    least = config.least_page_size(on_gpu=on_gpu)
    if least > config.choose_page_size(on_gpu=on_gpu):
        remedy = "Lower it, or raise --block-size" if least <= MAX_PAGE_SIZE else "Lower it"
        raise StartupError(
            f"--decode-context-parallel-size {config.context_parallel_size} needs pages of at least {least} "
            f"tokens on this device, and a page has at most {MAX_PAGE_SIZE}. {remedy}."
        )
