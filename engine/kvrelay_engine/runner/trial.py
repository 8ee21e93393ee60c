"""Tries a model whose code is not ours, before it serves or is captured."""

import logging
import traceback
import warnings

import torch

from kvrelay_core.errors import StartupError
from kvrelay_core.scheduler.output import StepShape
from kvrelay_engine.runner.model_runner import ModelRunner

logger = logging.getLogger(__name__)


@torch.inference_mode()
def try_steps(runner: ModelRunner, name: str, *, for_graphs: bool) -> bool:
    """Runs steps of padding. Returns whether CUDA graphs are asked for, and can capture them."""
    shapes = [StepShape(1, has_chunks=False)]
    try:
        runner.model.logits(runner.run_layers(shapes[0]))
    except (RuntimeError, AttributeError, TypeError, ValueError, IndexError) as error:
        raise StartupError(
            f"transformers' modules fail to run {name} here ({error}). Try another --dtype."
        ) from error
    if not for_graphs:
        return False
    assert runner.graphs.padding is not None
    if place := _first_wait(runner, [*shapes, runner.graphs.padding.shapes[0]]):
        logger.warning("%s waits for the GPU (%s), so it runs without CUDA graphs, more slowly.", name, place)
    return place is None


def _first_wait(runner: ModelRunner, shapes: list[StepShape]) -> str | None:
    """Where a step waits for the device. A capture would find that too, but might leave CUDA unusable."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        for shape in shapes:
            runner.run_layers(shape)
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((own for own in reversed(frames) if "modeling_" in own.filename), frames[-1])
        return f"{frame.filename.rpartition('/')[2]}, line {frame.lineno}"
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return None
