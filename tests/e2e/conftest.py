import os

import pytest

from testing.release import RELEASE, unpack_release
from testing.servers import serve
from testing.traffic import LAYOUTS, PAGE_SIZE, undisturbed


@pytest.fixture(scope="package", params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="package")
def without_triton(tmp_path_factory):
    """An environment in which Python finds no Triton, as on a Mac."""
    folder = tmp_path_factory.mktemp("without_triton")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="package")
def shared_server(layout, checkpoint, without_triton):
    flags = ["--device=cpu", f"--block-size={PAGE_SIZE}", "--max-num-batched-tokens=96", *LAYOUTS[layout]]
    with serve(checkpoint(), *flags, env=without_triton) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The tiny Llama in each layout, with prefill in small chunks."""
    with undisturbed(shared_server):
        yield shared_server


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which Python imports the release."""
    if (env := unpack_release(tmp_path_factory.mktemp("released"))) is None:
        pytest.skip(f"needs a clone that has commit {RELEASE}")
    return env
