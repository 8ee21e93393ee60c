"""Regenerate the committed stubs: python protos/generate.py [FOLDER]"""

import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CONTRACTS = HERE / "contracts"


def generate(destination: Path) -> None:
    scripts = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as scratch:
        options = [f"--{kind}_out={scratch}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
        options += [f"--plugin={scripts / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
        contracts = sorted(CONTRACTS.rglob("*.proto"))
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{CONTRACTS}"]
        subprocess.run([*protoc, *options, *map(str, contracts)], check=True)
        for stub in Path(scratch).rglob("*_pb2*"):
            # The proto package is kvrelay.v1, but in Python the name kvrelay belongs to the SDK.
            source = re.sub(r"\bkvrelay\.v1(?= import |\.\w+_pb2)", "kvrelay_protos", stub.read_text())
            (destination / stub.name).write_text(source)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "kvrelay_protos")
