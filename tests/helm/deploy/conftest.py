import pytest


@pytest.fixture(scope="session")
def models(checkpoint):
    """Two checkpoints that differ only in their weights."""
    return {"first": checkpoint(), "second": checkpoint(seed=1)}


@pytest.fixture(scope="session")
def oracles(models, oracle):
    return {name: oracle(folder) for name, folder in models.items()}
