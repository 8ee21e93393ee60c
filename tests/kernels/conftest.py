import pytest
import torch


@pytest.fixture(scope="session")
def device():
    """Where Triton kernels run: the GPU, or else the CPU through Triton's interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
