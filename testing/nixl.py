"""Marks the tests that need the extra `kvrelay[nixl]`."""

from importlib.util import find_spec

import pytest

needs_nixl = pytest.mark.skipif(
    not (find_spec("nixl_cu13") or find_spec("nixl_cu12")), reason="needs kvrelay[nixl]"
)
