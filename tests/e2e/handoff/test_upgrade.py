"""Today's code against release 0.1.0, which is unpacked from the repository's history."""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from kvrelay_core.kv_cache.connector import Source
from testing.checkpoints import random_prompt
from testing.servers import serve
from tests.kv_transfer.teams import HYBRID, NUM_PAGES, Shape, Team

pytestmark = [pytest.mark.slow, pytest.mark.needs("git")]

PAGE_SIZE, NUM_PROMPT_PAGES = 16, 5


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "-tp=1"), ("mistral", "-tp=1"), ("qwen3_5", "-tp=1"), ("llama", "-tp=2")]
)
def test_a_disk_cache_of_the_release_is_read_whole(released, checkpoint, oracle, tmp_path, family, layout):
    model, stored = checkpoint(family), tmp_path / "stored"
    flags = "--device=cpu", "--colocate", layout, f"--block-size={PAGE_SIZE}", "--kv-cache-size=16MiB"
    prompts = [random_prompt(NUM_PROMPT_PAGES * PAGE_SIZE + 3, seed) for seed in range(2)]
    with serve(model, *flags, f"--disk-cache={stored}", env=released) as server:
        for prompt in prompts:
            server.complete(prompt, max_tokens=1)
        server.wait_idle()
        assert server.stop() == 0
    files = {path.name: path.read_bytes() for path in stored.iterdir()}

    def repeat_the_prompts(name, env):
        """On a copy of the cache. Returns each prompt's cached tokens, and the files that were read."""
        folder, cached = shutil.copytree(stored, tmp_path / name), []
        for path in folder.iterdir():
            os.utime(path, (0, 0))  # a read renews it
        with serve(model, *flags, f"--disk-cache={folder}", env=env) as server:
            for prompt in prompts:
                reply = server.complete(prompt, max_tokens=8, ignore_eos=True)
                oracle(model).assert_greedy(prompt, reply["token_ids"])
                cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
            server.wait_idle()
        assert {file: (folder / file).read_bytes() for file in files} == files
        return cached, {file for file in files if (folder / file).stat().st_mtime}

    cached, read = repeat_the_prompts("today", None)
    assert min(cached) >= NUM_PROMPT_PAGES * PAGE_SIZE
    if family == "llama":
        assert read == files.keys()
    elif family == "mistral":  # a repeat needs only the last window
        assert 0 < len(read) < len(files)
    else:  # a repeat has no use for the pages after the last snapshot
        assert (cached, read) == repeat_the_prompts("released", released)


def test_damaged_files_that_the_release_wrote_without_checksums_are_removed_and_stored_again(
    released, checkpoint, oracle, tmp_path
):
    model, prompt = checkpoint("llama"), random_prompt(NUM_PROMPT_PAGES * PAGE_SIZE + 3)
    flags = "--device=cpu", f"--block-size={PAGE_SIZE}", "--kv-cache-size=16MiB", f"--disk-cache={tmp_path}"
    with serve(model, *flags, "--colocate", "--no-kv-checksums", env=released) as server:
        server.complete(prompt, max_tokens=1)
        server.wait_idle()
        assert server.stop() == 0
    paths, damage = sorted(tmp_path.iterdir()), b"\x7f" * 8
    assert len(paths) >= NUM_PROMPT_PAGES
    for path, offset in zip(paths, itertools.cycle([0, 60, 72, 1000, -64])):
        data = bytearray(path.read_bytes())
        data[offset : offset + 8] = damage
        path.write_bytes(data)

    with serve(model, *flags) as server:
        reply = server.complete(prompt, max_tokens=8, ignore_eos=True)
        oracle(model).assert_greedy(prompt, reply["token_ids"])
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        server.wait_idle()
        assert server.stop() == 0
    for path in paths:
        data = path.read_bytes()
        assert damage not in data
        assert data[60:68] != bytes(8), "it has no checksum"


_RELEASED_PEER = """
import sys
from tests.kv_transfer.teams import HYBRID, NUM_PAGES, Shape, Team

keys, pages = [b"T" * 32, b"S" * 32], [1, NUM_PAGES]
team = Team(HYBRID, Shape(2))
assert team[0].load(keys, pages, sys.argv[1]) == ["peer", "peer"] and all(team[0].has(keys, pages))
team[0].published.update(zip(keys, pages))
print(team.address, flush=True)
sys.stdin.read()
"""


def test_workers_of_the_release_and_of_today_pull_from_each_other(released):
    keys, pages = [b"T" * 32, b"S" * 32], [1, NUM_PAGES]
    with closing(Team(HYBRID, Shape(stages=(2, 4)))) as team:
        team[0].publish(keys, pages)
        command = [sys.executable, "-P", "-c", _RELEASED_PEER, team.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | released, **pipes) as peer:
            address = peer.stdout.readline().strip()
            assert address, "the released worker could not pull"
            team[0].wipe()
            assert team[0].load(keys, pages, address) == [Source.PEER] * 2
            assert all(team[0].has(keys, pages))
