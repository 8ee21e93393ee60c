"""Fits a layout to the model and the device, or refuses it. The layers check how they are shared out."""

from dataclasses import replace

from kvrelay_core.config import EngineConfig
from kvrelay_core.errors import StartupError
from kvrelay_engine.hardware import Hardware
from kvrelay_engine.limits import Limits
from kvrelay_engine.models import Architecture

_MAX_PAGE_SIZE = 256
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def fit_layout(
    config: EngineConfig, architecture: Architecture, hardware: Hardware, limits: Limits
) -> Limits:
    if config.expert_parallel and not any(map(architecture.config.fields.get, _EXPERT_COUNTS)):
        raise StartupError(f"{architecture.config.model_name} has no experts. Drop --enable-expert-parallel.")
    least = config.least_page_size(on_gpu=hardware.is_gpu)
    if least > (config.page_size or _MAX_PAGE_SIZE):
        remedy = (
            "Raise --block-size" if least <= _MAX_PAGE_SIZE else f"The most is {_MAX_PAGE_SIZE}: lower it"
        )
        raise StartupError(
            f"--decode-context-parallel-size {config.context_parallel_size} needs pages of at least {least} "
            f"tokens on this device. {remedy}."
        )
    return replace(limits, page_size=max(limits.page_size, least))
