"""The committed gRPC stubs are what the contracts generate."""

import subprocess
import sys

import pytest

from testing import REPOSITORY

PROTOS = REPOSITORY / "protos"


def stubs_in(folder):
    return {path.name: path.read_text() for path in folder.glob("*_pb2*")}


def test_stubs_are_fresh(tmp_path):
    pytest.importorskip("grpc_tools")
    subprocess.run([sys.executable, PROTOS / "generate.py", tmp_path], check=True)
    assert stubs_in(tmp_path), "nothing was generated"
    assert stubs_in(PROTOS / "kvrelay_protos") == stubs_in(tmp_path), "run python protos/generate.py"
