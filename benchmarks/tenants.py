"""How much later a light tenant's first token comes beside a tenant that floods the server.

    kvrelay serve MODEL --api-key heavy light
    python benchmarks/tenants.py http://127.0.0.1:8000

The light tenant sends one request at a time: first alone, and then while the heavy one keeps --clients open.
Last, one such request goes under the heavy tenant's key, which shows how long the flood's queue is.
No prompt is cached.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import random
import re
import statistics
import time

import aiohttp
import uvloop

VOCAB_SIZE = 200  # any model has these ids


def open_session(url):
    timeout = aiohttp.ClientTimeout(total=None)
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def first_token_s(session, key, num_prompt_tokens, max_tokens):
    """Streams a request to its end."""
    prompt = random.choices(range(VOCAB_SIZE), k=num_prompt_tokens)
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    began_s, first_s, tail = time.perf_counter(), None, b""
    async with session.post("/v1/completions", json=body, headers={"x-api-key": key}) as response:
        assert response.status == 200, await response.text()
        async for data in response.content.iter_any():
            if first_s is None and b"data:" in data:
                first_s = time.perf_counter()
            tail = (tail + data)[-32:]
    assert b"[DONE]" in tail, "a stream failed"
    return first_s - began_s


def flood(options):
    async def client(session):
        while True:  # of unequal lengths, or they would all end together
            prompt, output = (random.randint(n // 2, n * 3 // 2) for n in options.flood_lengths)
            await first_token_s(session, options.heavy_key, prompt, output)

    async def main():
        async with open_session(options.url) as session:
            await asyncio.gather(*(client(session) for _ in range(options.clients)))

    uvloop.run(main())


async def probe(session, options, num_prompt_tokens):
    times_s = []
    for _ in range(options.probes):
        await asyncio.sleep(random.uniform(0, 2 * options.pause))
        times_s.append(await first_token_s(session, options.light_key, num_prompt_tokens, 2))
    return statistics.median(times_s), max(times_s)


async def tokens_so_far(session):
    async with session.get("/metrics") as response:
        totals = re.findall(
            r"(?m)^vllm:(?:prompt|generation)_tokens_total\{.*\} (\S+)", await response.text()
        )
    return sum(map(float, totals)), time.perf_counter()


async def tokens_per_s(session, since):
    tokens, now_s = await tokens_so_far(session)
    return (tokens - since[0]) / (now_s - since[1])


async def measure(options, flooder):
    async with open_session(options.url) as session:
        await first_token_s(session, options.light_key, max(options.lengths), 2)
        alone_s = {length: (await probe(session, options, length))[0] for length in options.lengths}
        flooder.start()
        await asyncio.sleep(options.ramp / 2)
        since = await tokens_so_far(session)
        await asyncio.sleep(options.ramp / 2)
        print(f"The flood alone has {await tokens_per_s(session, since):,.0f} tokens/s.")
        print("prompt   alone ms   beside the flood ms   ratio   slowest ms   all tokens/s", flush=True)
        for length, before_s in alone_s.items():
            since = await tokens_so_far(session)
            median_s, slowest_s = await probe(session, options, length)
            print(
                f"{length:6} {before_s * 1e3:10.1f} {median_s * 1e3:21.1f} {median_s / before_s:7.2f} "
                f"{slowest_s * 1e3:12.1f} {await tokens_per_s(session, since):14,.0f}",
                flush=True,
            )
        wait = f"over {options.patience:g} s"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(options.patience):
                wait = f"{await first_token_s(session, options.heavy_key, options.lengths[0], 2):.2f} s"
        print(f"Under the heavy key, the first token took {wait}.")
        assert flooder.is_alive(), "the flood ended early"


def main():
    def counts(text):
        return [int(count) for count in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--heavy-key", default="heavy")
    parser.add_argument("--light-key", default="light")
    parser.add_argument("--clients", type=int, default=512, help="the flood's open requests")
    parser.add_argument("--flood-lengths", type=counts, default="512,128", help="its mean prompt and output")
    parser.add_argument("--lengths", type=counts, default="128,512,2048", help="the light tenant's prompts")
    parser.add_argument("--probes", type=int, default=21, help="of each length")
    parser.add_argument("--pause", type=float, default=0.1, help="mean seconds between them")
    parser.add_argument("--ramp", type=float, default=10, help="seconds for the flood to build up")
    parser.add_argument("--patience", type=float, default=30, help="seconds, for the last request")
    options = parser.parse_args()
    flooder = multiprocessing.get_context("spawn").Process(target=flood, args=(options,), daemon=True)
    uvloop.run(measure(options, flooder))


if __name__ == "__main__":
    main()
