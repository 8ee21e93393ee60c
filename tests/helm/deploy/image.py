"""What a container's root is made of: a built image, or else this Python and this tree."""

import contextlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from testing import REPOSITORY
from testing.kubernetes import run

_MADE_FOR_A_POD = ("proc", "dev", "sys", "etc", "tmp", "cache")


@dataclass(frozen=True)
class Image:
    files: dict  # a path in the container -> one on this machine
    variables: dict
    etc: Path | None = None


def this_tree():
    paths = ("/usr", "/bin", "/sbin", "/lib", "/lib64", sys.base_prefix, sys.prefix, REPOSITORY)
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    if "PYTHONPATH" in os.environ:  # as in a worktree that borrows another's environment
        variables["PYTHONPATH"] = os.environ["PYTHONPATH"]
    return Image({path: path for path in paths}, variables)


@contextlib.contextmanager
def built(name):
    """An image in buildah's local storage."""
    container = run("buildah", "from", "--pull-never", name)[0].strip()
    try:
        root = Path(run("buildah", "mount", container)[0].strip())
        config = json.loads(run("buildah", "inspect", container)[0])["OCIv1"]["config"]
        files = {f"/{path.name}": path for path in root.iterdir() if path.name not in _MADE_FOR_A_POD}
        yield Image(files, dict(entry.split("=", 1) for entry in config["Env"]), root / "etc")
    finally:
        run("buildah", "rm", container)
