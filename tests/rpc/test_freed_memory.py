import asyncio

from kvrelay_rpc.memory import resident_bytes, return_freed_memory


def test_freed_memory_between_live_blocks_goes_back_to_the_system():
    async def resident_before_and_after():
        trimming = asyncio.create_task(return_freed_memory(period_s=0.01))
        await asyncio.sleep(0)
        blocks = [bytes([index % 256]) * 60_000 for index in range(4000)]  # too small to be mapped apart
        before_bytes = resident_bytes()
        blocks = blocks[::-50]
        async with asyncio.timeout(30):
            while resident_bytes() > before_bytes - (150 << 20):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        trimming.cancel()
        return before_bytes, resident_bytes()

    before_bytes, after_bytes = asyncio.run(resident_before_and_after())
    assert before_bytes - after_bytes > 100 << 20
