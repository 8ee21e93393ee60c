"""Tries every decoder that transformers has, at a tiny size, and prints the page that lists the results.

    python -m testing.sweep > docs/reference/transformers-models.md

With model types as arguments, it tries only those. It fails if a model is served and differs.
"""

import json
import re
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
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

_PAGE = """# transformers' models

What kvrelay does with each causal and each image-to-text `model_type` of transformers {version}.
`python -m testing.sweep` generates this page from their default configs, at a tiny size and with random
weights. A checkpoint's own config decides: Falcon is refused with ALiBi, and BERT unless it is a decoder.

## Native

[Models](models.md) describes these {native}

## Served on transformers' modules

On a CPU in float32, each gave the logits of transformers' eager attention, to within 2e-4 of the largest,
for prompts in chunks, in a mixed batch and while decoding past the window. With `--deterministic`, its bits
did not depend on the batch. [Models](models.md#any-other-decoder) gives the limits of these {matches}

## Refused

These {num_refused} are refused before their weights are downloaded.

| Reason | `model_type` |
|---|---|
{refused}

## Not compared

A checkpoint of one of these gets the same checks at start-up as any other, and is served if it passes them.
The sweep has no tiny form that transformers can run of these {untried}
"""


def compare(folder, model_type, expected=None):
    """Raises AssertionError unless the fall-back has transformers' logits for every token."""
    model = load(folder, engine=ON_TRANSFORMERS)
    expected = expected or decoders.eager_logits(folder, model_type, PROMPTS)
    for found, own in zip(Steps(model, PROMPTS).run(PIECES, padding=3), expected, strict=True):
        torch.testing.assert_close(found[:, : own.shape[1]], own, rtol=0, atol=TOLERANCE * own.abs().max())


def compare_batches(folder):
    """Raises AssertionError unless --deterministic gives the same bits in any batch."""
    model = load(folder, engine=ON_TRANSFORMERS, mode=KernelMode.REFERENCE_DETERMINISTIC)
    prompts = [prompt[:27] for prompt in PROMPTS[:2]]
    mixed, alone = Steps(model, prompts).run([13, 9], padding=3), Steps(model, prompts[:1]).run([26])
    assert torch.equal(mixed[0], alone[0]), "its bits depend on the batch"


def verdict(model_type, folder):
    """One of the three names above, or why it is refused."""
    if model_type in FAMILIES:
        return NATIVE
    try:
        decoders.write_decoder(folder, model_type)
        expected = decoders.eager_logits(folder, model_type, PROMPTS)
    except Exception as error:
        print(f"transformers cannot run a tiny {model_type}: {error!r:.200}", file=sys.stderr)
        return verdict_without_weights(model_type, folder)
    try:
        compare(folder, model_type, expected)
    except StartupError as error:
        return reason(error)
    compare_batches(folder)
    return MATCHES


def verdict_without_weights(model_type, folder):
    """A refusal needs none, so the default config will do, unless it is itself incomplete."""
    try:
        decoders.write_default_config(folder, model_type)
    except Exception:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    try:
        read_model_config(ModelSource(model_type, folder, ""))
    except StartupError as error:
        is_incomplete = reason(error).startswith("transformers fails") and model_type not in decoders.CAUSAL
        return UNTRIED if is_incomplete else reason(error)
    return UNTRIED


def reason(error):
    """Without its details, so that models share it."""
    text = str(error.__cause__ or error)
    if "pixel_values" in text:
        return "it cannot run without an image"
    if "timm" in text:
        return "transformers cannot build it without timm, which kvrelay does not install"
    return re.sub(r", before .*| \(\w+Error: .*", "", text)


def page(verdicts):
    groups = defaultdict(list)
    for model_type, found in verdicts.items():
        groups[found].append(f"`{model_type}`")
    lists = {}
    for name in (NATIVE, MATCHES, UNTRIED):
        names = groups.pop(name, [])
        lists[name] = f"{len(names)}:\n\n{textwrap.fill(', '.join(names), 128, break_on_hyphens=False)}"
    rows = [f"| {why[0].upper()}{why[1:]} | {', '.join(names)} |" for why, names in sorted(groups.items())]
    count = sum(map(len, groups.values()))
    return _PAGE.format(version=transformers.__version__, num_refused=count, refused="\n".join(rows), **lists)


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    verdicts = {}
    for model_type in model_types or sorted({*decoders.CAUSAL, *decoders.MULTIMODAL}):
        with tempfile.TemporaryDirectory() as folder:
            verdicts[model_type] = verdict(model_type, Path(folder))
        print(f"{model_type}: {verdicts[model_type]}", file=sys.stderr)
    print(page(verdicts), end="")


if __name__ == "__main__":
    main(sys.argv[1:])
