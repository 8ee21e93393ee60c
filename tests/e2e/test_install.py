"""A plain `pip install` of the last commit, outside the checkout, gives a working `kvrelay serve`."""

import subprocess
import sys
from importlib import metadata

import pytest

from testing import REPOSITORY
from testing.checkpoints import random_prompt
from testing.servers import serve


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(source, tmp_path, checkpoint, oracle, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    requirement = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", REPOSITORY, "clone")
        run(sys.executable, "-m", "build", "--outdir=dist", "clone")  # an sdist, then a wheel from it
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    scripts = tmp_path / "venv/bin"
    # The torch that is here already, so that pip need not download another.
    run(scripts / "pip", "install", "--quiet", f"torch=={metadata.version('torch').partition('+')[0]}")
    run(scripts / "pip", "install", "--quiet", requirement)

    with serve(checkpoint(), "--device=cpu", command=[scripts / "kvrelay"], cwd=tmp_path) as server:
        prompt = random_prompt(40)
        oracle(checkpoint()).assert_greedy(prompt, server.complete(prompt, max_tokens=16)["token_ids"])
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.post(
            "/v1/chat/completions", messages=messages, max_tokens=4, response_format={"type": "json_object"}
        )
        assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")
        run(scripts / "kvrelay", "bench", server.url, "--requests=2", "--input-tokens=8", "--output-tokens=4")
        assert server.stop() == 0
