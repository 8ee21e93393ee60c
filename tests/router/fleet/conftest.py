import inspect

import pytest
import uvloop

from tests.router.fleet.rig import Rig


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a coroutine test on uvloop, and check afterwards that its fleet has leaked nothing."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}

    async def run():
        async with arguments["rig"]:
            await pyfuncitem.obj(**arguments)

    uvloop.run(run())
    return True


@pytest.fixture
def rig(caplog):
    return Rig(caplog)
