from tests.router.fixtures import agent, folder, router, shared_agent, shared_router  # noqa: F401
