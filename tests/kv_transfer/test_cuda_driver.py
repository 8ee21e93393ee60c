"""`CudaDriver` with the real cuda-bindings, over a stand-in for the driver library that checks each call."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay_kv_transfer.memory import cuda_driver
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver, CudaError
from testing import REPOSITORY


def host_tensor(address, size_bytes):
    return torch.frombuffer((ctypes.c_ubyte * size_bytes).from_address(address), dtype=torch.uint8)


def check_every_call():
    driver = CudaDriver(torch.device("cuda", 3))
    stream, memory = driver.create_stream(), driver.allocate(8192)

    source = torch.arange(100, dtype=torch.uint8)
    for count in (1, 3):
        offsets, sizes = np.arange(count) * 10, np.full(count, 2)
        driver.copy(memory.zero_().data_ptr() + offsets, source.data_ptr() + offsets + 1, sizes, stream)
        assert memory[memory > 0].tolist() == [1, 2, 11, 12, 21, 22][: 2 * count]

    handle, offset = driver.export_memory(memory[512:])
    assert (handle, offset) == (bytes(range(0, 256, 4)), 512)
    mapped = driver.map_memory(handle)
    assert (mapped.data_ptr(), len(mapped)) == (memory.data_ptr(), 8192)
    driver.unmap_memory(mapped)

    driver.pin(memory[4096:])
    driver.unpin(memory[4096:])
    with pytest.raises(CudaError, match="cuIpcOpenMemHandle failed with CUDA_ERROR_INVALID_VALUE"):
        driver.map_memory(bytes(64))
    with pytest.raises(CudaError, match="cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"):
        driver.allocate(1 << 60)


@pytest.mark.needs("gcc")
@pytest.mark.skipif(
    cuda_driver.cuda is None or torch.version.cuda, reason="needs cuda-bindings, and torch for CPUs"
)
def test_every_call_reaches_the_driver_with_the_right_arguments(tmp_path):
    source, library = Path(__file__).with_name("fake_libcuda.c"), tmp_path / "libcuda.so.1"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source, "-ldl"], check=True
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, "-m", __name__], cwd=REPOSITORY, env=environment, check=True)


if __name__ == "__main__":
    cuda_driver.device_tensor = host_tensor
    torch.cuda.ExternalStream = lambda handle, _: SimpleNamespace(cuda_stream=handle)
    for version in (12080, min(13000, cuda_driver.cuda.CUDA_VERSION)):
        os.environ["FAKE_CUDA_VERSION"] = str(version)
        check_every_call()
