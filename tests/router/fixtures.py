"""Fixtures that the router's tests and the SDK's share."""

import pytest

from tests.router.harness import AGENT_TEMPLATE, Router, write_model_folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model_folder(tmp_path_factory.mktemp("router"), adds_bos=True)


@pytest.fixture(scope="module")
def shared_router(folder):
    with Router(folder) as router:
        yield router


@pytest.fixture(scope="module")
def shared_agent(folder):
    with Router(folder, chat_template=AGENT_TEMPLATE) as router:
        yield router


def _left_idle(router):
    router.fleet.reset()
    yield router
    router.wait_idle()


@pytest.fixture
def router(shared_router):
    yield from _left_idle(shared_router)


@pytest.fixture
def agent(shared_agent):
    """A router for a model that reasons and calls tools."""
    yield from _left_idle(shared_agent)
