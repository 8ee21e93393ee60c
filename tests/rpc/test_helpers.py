"""Helper processes end with their owner, and take their turns in order."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from kvrelay_router.structured_output.compiler import GrammarCompiler
from kvrelay_router.structured_output.spec import GrammarSpec, OutputFormat
from kvrelay_rpc.helpers.owner import HelperQueue
from testing.servers import wait_until

OWNER = """
import asyncio
from kvrelay_router.structured_output.compiler import GrammarCompiler
from kvrelay_router.structured_output.spec import GrammarSpec, OutputFormat

async def main():
    compiler = GrammarCompiler()
    await compiler.compile(GrammarSpec(OutputFormat("regex", '"a"', "regex")))
    print("compiled", flush=True)
    await asyncio.sleep(60)

asyncio.run(main())
"""


def test_a_preloaded_compiler_has_a_helper_before_its_first_grammar():
    async def scenario():
        compiler, before = GrammarCompiler(), set(psutil.Process().children(recursive=True))
        compiler.preload()
        async with asyncio.timeout(60):
            while len(set(psutil.Process().children(recursive=True)) - before) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        grammar = await compiler.compile(GrammarSpec(OutputFormat("regex", '"ab+"', "regex")))
        compiler.close()
        return grammar.text

    assert "ab+" in asyncio.run(scenario())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_even_stopped_helpers_end_with_an_owner_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, text=True) as owner:
        assert owner.stdout.readline() == "compiled\n"
        descendants = psutil.Process(owner.pid).children(recursive=True)
        assert len(descendants) >= 2
        for process in descendants:
            assert not any("torch" in region.path for region in process.memory_maps())
        descendants[-1].send_signal(signal.SIGSTOP)
        owner.kill()
    wait_until(lambda: all(map(has_ended, descendants)), "the helpers to end")


@pytest.mark.needs("unshare")
@pytest.mark.slow
def test_helpers_need_no_writable_file_system():
    mounts = "for m in / /tmp /dev/shm; do mount --bind $m $m; mount -o remount,bind,ro $m; done"
    script = f'{mounts}; touch /tmp/kvrelay-probe && exit 9; exec "$0" -c "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable]
    done = subprocess.run([*command, OWNER.replace("(60)", "(0)")], capture_output=True, text=True)
    if "unshare failed" in done.stderr:
        pytest.skip("this user cannot make a mount namespace")
    assert (done.returncode, done.stdout) == (0, "compiled\n"), done.stderr


def test_the_smallest_waiting_call_goes_first_and_one_that_leaves_passes_its_turn_on():
    async def scenario():
        queue, order = HelperQueue(1), []

        async def call(size):
            async with queue.turn(size):
                order.append(size)

        async with queue.turn(0):
            tasks = {size: asyncio.create_task(call(size)) for size in (9, 1, 5, 3, 7)}
            await asyncio.sleep(0)
            tasks[5].cancel()
        tasks[1].cancel()  # after it has been given the turn
        await asyncio.wait(tasks.values())
        return order

    assert asyncio.run(scenario()) == [3, 7, 9]
