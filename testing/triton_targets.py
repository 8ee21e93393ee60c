"""Compile exactly what a function would launch, for cards that this machine does not have.

    def launch_norms(dtype):  # at the top level of a test file; CPU tensors will do
        select(KernelMode.FAST).rms_norm(torch.empty(8, 4096, dtype=dtype), ...)

    def test_norms_compile_for_every_card():
        compile_for_cards(launch_norms, torch.bfloat16)

The work is done in a child process, because one that interprets kernels cannot also compile them.
"""

import inspect
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget

from kvrelay_kernels.card import Card
from kvrelay_kernels.launch import compile_only
from testing import REPOSITORY

CARDS = {
    80: Card(80, num_sms=108, shared_memory_bytes=166_912),  # A100
    86: Card(86, num_sms=28, shared_memory_bytes=101_376),  # RTX 3060
    89: Card(89, num_sms=142, shared_memory_bytes=101_376),  # L40S
    90: Card(90, num_sms=132, shared_memory_bytes=232_448),  # H100
    100: Card(100, num_sms=148, shared_memory_bytes=232_448),  # B200
}
_TENSOR_MEMORY_COLUMNS = 512


def two_cards_then_the_rest():
    """Parameters for `capabilities`. Compiling takes long, so all but sm_86 and sm_90 are slow."""
    quick = (86, 90)
    rest = tuple(card for card in CARDS if card not in quick)
    return [pytest.param(quick, id="two cards"), pytest.param(rest, id="the rest", marks=pytest.mark.slow)]


def compile_for_cards(function, *args, capabilities=tuple(CARDS)):
    """Check that the launches of `function(*args)` compile for each card and fit it.

    Returns each capability's distinct kernels, with their `name`, `shared_memory_bytes` and `ptx`.
    """
    compiled = _in_child(function, args, capabilities, compiles=True)
    for capability, kernels in compiled.items():
        assert kernels, f"{function.__name__} launched nothing on sm_{capability}"
        for kernel in kernels:
            where = f"{kernel.name} on sm_{capability}"
            assert kernel.shared_memory_bytes <= CARDS[capability].shared_memory_bytes, where
            assert kernel.tensor_memory_columns <= _TENSOR_MEMORY_COLUMNS, where
    return compiled


def call_for_card(function, *args, capability=90):
    """What `function(*args)` returns in a process where that card seems to be present."""
    return _in_child(function, args, [capability], compiles=False)[capability]


def _in_child(function, args, capabilities, *, compiles):
    with tempfile.NamedTemporaryFile() as result:
        child = subprocess.run(
            [sys.executable, "-m", "testing.triton_targets", result.name],
            input=pickle.dumps((inspect.getfile(function), function.__name__, args, capabilities, compiles)),
            cwd=REPOSITORY,
            env={**os.environ, "TRITON_INTERPRET": "0"},
            capture_output=True,
        )
        assert child.returncode == 0, child.stderr.decode()[-6000:]
        return pickle.load(result)


class AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, card):
        self._card = card
        properties = {"multiprocessor_count": card.num_sms, "max_shared_mem": card.shared_memory_bytes}
        self.utils = SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_target(self):
        return GPUTarget("cuda", self._card.capability, 32)

    def get_current_device(self):
        return self._card.capability  # Triton keeps a kernel's target and variants by device

    def get_current_stream(self, device):
        return 0


def _compile(function, args):
    with compile_only() as kernels:
        function(*args)
    return [
        SimpleNamespace(
            name=kernel.name,
            shared_memory_bytes=kernel.metadata.shared,
            tensor_memory_columns=getattr(kernel.metadata, "tmem_size", None) or 0,
            ptx=kernel.asm["ptx"],
        )
        for kernel in kernels
    ]


def _main():
    path, name, args, capabilities, compiles = pickle.load(sys.stdin.buffer)
    function = runpy.run_path(path)[name]
    results = {}
    for capability in capabilities:
        triton.runtime.driver.set_active(AbsentCard(CARDS[capability]))
        results[capability] = _compile(function, args) if compiles else function(*args)
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _main()
