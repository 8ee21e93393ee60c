"""Builds a model on a device from its checkpoint."""

import torch

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.models.architecture import Architecture
from kvrelay_engine.models.interface import Model
from kvrelay_engine.models.llama import Llama
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import WeightLoader
from kvrelay_kernels.mode import KernelMode


def load_model(
    source: ModelSource,
    architecture: Architecture,
    *,
    dtype: torch.dtype,
    device: torch.device,
    mode: KernelMode,
    max_model_len: int,
) -> Model:
    """Positions must stay below `max_model_len`."""
    weights = WeightLoader(source.folder, dtype, device)
    try:
        return Llama(Parts(weights, mode, architecture.rope.table(max_model_len, device)), architecture)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The weights of {source.name} do not fit in the free memory of {device} as {dtype}. "
            "Stop other processes on that device, or use a narrower --dtype or a smaller model."
        ) from error
