from contextlib import ExitStack, closing

import pytest
import torch


@pytest.fixture
def opened():
    """`opened(thing)` returns it, and closes it after the test."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def node(opened):
    """`node(**options)` starts a Node, on the GPU if there is one."""
    from testing.kv_nodes import Node, wait_until

    def start(*arguments, **options):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        started = opened(Node(*arguments, device=device, **{"transports": ("tcp",), **options}))
        wait_until(lambda: not started.is_pinning())
        return started

    return start


@pytest.fixture
def team(opened):
    """`team(model, shape, **options)` starts a Team, on the GPU if there is one."""
    from tests.kv_transfer.teams import Team

    def start(*arguments, **options):
        started = opened(Team(*arguments, device="cuda" if torch.cuda.is_available() else "cpu", **options))
        started.wait_for_cpu_tiers()
        return started

    return start
