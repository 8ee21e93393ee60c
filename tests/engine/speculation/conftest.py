import functools

import pytest


@pytest.fixture(scope="session")
def with_mtp(checkpoint, tmp_path_factory):
    """`with_mtp(family)` is a shared folder from add_mtp."""
    from testing.mtp import add_mtp

    @functools.cache
    def get(family, **options):
        return add_mtp(checkpoint(family), tmp_path_factory.mktemp(f"{family}-mtp"), **options)

    return get
