"""Tries every decoder that transformers has, at a tiny size, and prints the page that lists the results.

    python -m testing.sweep > docs/reference/transformers-models.md

With model types as arguments, it tries only those. It fails if a model is served and differs.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.models import read_model_config
from kvrelay_engine.models.loader import FAMILIES
from kvrelay_kernels.mode import KernelMode
from testing import decoders
from testing.checkpoints import random_prompt
from testing.model_steps import Steps, load

ON_TRANSFORMERS = EngineConfig(model_impl="transformers")
NATIVE, MATCHES, UNTRIED = "native", "matches", "untried"
PROMPTS = [random_prompt(length) for length in (61, 45, 30)]
# Two prompts in chunks, beside one that decodes from its first token to past the window.
PIECES = [23, 7, 1]
TOLERANCE = 2e-4  # of the largest logit


def compare(folder, model_type):
    """Raises AssertionError unless the fall-back has transformers' logits for every token."""
    model = load(folder, engine=ON_TRANSFORMERS)
    expected = decoders.eager_logits(folder, model_type, PROMPTS)
    for found, own in zip(Steps(model, PROMPTS).run(PIECES, padding=3), expected, strict=True):
        width = min(found.shape[1], own.shape[1])
        torch.testing.assert_close(found[:, :width], own[:, :width], rtol=0, atol=TOLERANCE * own.abs().max())


def compare_batches(folder):
    """Raises AssertionError unless --deterministic gives the same bits in any batch."""
    model = load(folder, engine=ON_TRANSFORMERS, mode=KernelMode.REFERENCE_DETERMINISTIC)
    prompts = [prompt[:27] for prompt in PROMPTS[:2]]
    mixed, alone = Steps(model, prompts).run([13, 9], padding=3), Steps(model, prompts[:1]).run([26])
    assert torch.equal(mixed[0], alone[0]), "its bits depend on the batch"


def verdict(model_type, folder):
    if model_type in FAMILIES:
        return NATIVE
    try:
        try:
            decoders.write_decoder(folder, model_type)
        except Exception as error:  # a refusal needs no weights, so the default size will do
            print(f"{model_type} has no tiny form: {error!r:.200}", file=sys.stderr)
            decoders.write_default_config(folder, model_type)
            read_model_config(ModelSource(model_type, folder, ""))
            return UNTRIED
        compare(folder, model_type)
        compare_batches(folder)
    except StartupError as error:
        return str(error.__cause__ or error)
    return MATCHES


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for model_type in model_types or sorted({*decoders.CAUSAL, *decoders.MULTIMODAL}):
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = verdict(model_type, Path(folder))
            except Exception as error:
                import traceback

                found = (
                    "FAILED "
                    + " ".join(repr(error).split())[:300]
                    + str(traceback.extract_tb(error.__traceback__)[-3:])
                )
        print(model_type, found, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
