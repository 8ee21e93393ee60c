"""Release 0.1.0, unpacked from the repository's history."""

import io
import os
import subprocess
import sys
import tarfile

from testing import REPOSITORY

RELEASE = "14e4a25"


def unpack_release(folder):
    """The environment in which Python imports the release, or None if this clone lacks it."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        return None
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    roots = {path.parent for path in folder.glob("*/kvrelay*") if path.is_dir()}
    env = {"PYTHONPATH": os.pathsep.join(map(str, [folder, *roots]))}
    where = [sys.executable, "-P", "-c", "import kvrelay_worker; print(kvrelay_worker.__file__)"]
    assert subprocess.check_output(where, env=os.environ | env, text=True).startswith(str(folder))
    return env
