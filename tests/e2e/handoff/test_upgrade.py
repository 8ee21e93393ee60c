"""Today's code against release 0.1.0, which is unpacked from the repository's history."""

import io
import os
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from kvrelay_core.kv_cache.connector import Source
from testing import REPOSITORY
from testing.checkpoints import random_prompt
from testing.servers import serve
from tests.kv_transfer.teams import HYBRID, NUM_PAGES, Shape, Team

pytestmark = [pytest.mark.slow, pytest.mark.needs("git")]

RELEASE = "14e4a25"
PAGE_SIZE, NUM_PROMPT_PAGES = 16, 5


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which Python imports the release."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    roots = {path.parent for path in folder.glob("*/kvrelay*") if path.is_dir()}
    env = {"PYTHONPATH": os.pathsep.join(map(str, [folder, *roots]))}
    where = [sys.executable, "-P", "-c", "import kvrelay_worker; print(kvrelay_worker.__file__)"]
    assert subprocess.check_output(where, env=os.environ | env, text=True).startswith(str(folder))
    return env


@pytest.mark.parametrize(("family", "layout"), [("llama", "-tp=1"), ("qwen3_5", "-tp=1"), ("llama", "-tp=2")])
def test_a_disk_cache_of_the_release_is_read_whole(released, checkpoint, oracle, tmp_path, family, layout):
    model = checkpoint(family)
    flags = "--device=cpu", "--colocate", layout, f"--block-size={PAGE_SIZE}", f"--disk-cache={tmp_path}"
    prompts = [random_prompt(NUM_PROMPT_PAGES * PAGE_SIZE, seed) for seed in range(2)]
    with serve(model, *flags, "--kv-cache-size=16MiB", env=released) as server:
        for prompt in prompts:
            server.complete(prompt, max_tokens=1)
        server.wait_idle()
        assert server.stop() == 0
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(files) >= len(prompts) * NUM_PROMPT_PAGES
    for path in files:
        os.utime(path, (0, 0))  # a read renews it

    with serve(model, *flags, "--kv-cache-size=16MiB") as server:
        for prompt in prompts:
            # A repeat must compute its last token, and a hybrid model the page that holds it.
            for text, least in (([*prompt, 5, 6], len(prompt)), (prompt, len(prompt) - PAGE_SIZE)):
                reply = server.complete(text, max_tokens=8, ignore_eos=True)
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= least
                oracle(model).assert_greedy(text, reply["token_ids"])
        server.wait_idle()
    assert [path.name for path in files if not path.stat().st_mtime] == []
    assert all(path.read_bytes() == data for path, data in files.items())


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
