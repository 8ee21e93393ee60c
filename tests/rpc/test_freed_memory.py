"""Each case has a process of its own, since it changes how that process allocates."""

import subprocess
import sys

_RUN = """
import asyncio
from kvrelay_rpc.memory import resident_bytes, return_freed_memory

def allocate(count):
    return [bytes([index % 256]) * 60_000 for index in range(count)]  # too small to be mapped apart

async def main():
    trimming = asyncio.create_task(return_freed_memory(period_s=0.01))
    await asyncio.sleep(0)
    before_bytes = resident_bytes()
    {burst}
    async with asyncio.timeout(20):
        while resident_bytes() > before_bytes + ({kept_mib} << 20):
            await asyncio.sleep(0.01)

asyncio.run(main())
"""


def is_given_back(burst, kept_mib):
    return subprocess.run([sys.executable, "-c", _RUN.format(burst=burst, kept_mib=kept_mib)]).returncode == 0


def test_freed_memory_between_live_blocks_goes_back_to_the_system():
    assert is_given_back("blocks = allocate(4000); await asyncio.sleep(0.05); blocks = blocks[::-50]", 80)


def test_a_thread_keeps_nothing_of_its_burst_after_a_large_body():
    assert is_given_back("bytearray(15 << 20); await asyncio.to_thread(lambda: len(allocate(400)))", 8)
