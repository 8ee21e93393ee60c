"""Coverage-guided fuzzing with atheris, for slow tests.

    def parse_anything(data):  # at the top level of the test's module
        with contextlib.suppress(ParseError):
            parse(data)

    @pytest.mark.slow
    def test_the_parser_raises_only_its_own_error():
        fuzz(parse_anything, instrument=["kvrelay_router"], seeds=[b"a valid input"])

libFuzzer ends the process that it runs in, so the target runs in a child.
"""

import importlib
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from testing import REPOSITORY


def fuzz(target, *, instrument, seeds=(), tokens=(), seconds=10, max_bytes=4096):
    """Fails, showing the input, if `target(data)` raises, takes 10 s or needs 4 GiB.

    `instrument` names the top-level packages whose coverage guides the search. `seeds` are inputs to start
    from, and `tokens` are byte strings worth inserting, such as a format's keywords.
    """
    if importlib.util.find_spec("atheris") is None:
        pytest.skip("needs atheris, which has no wheel for this platform")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (corpus := folder / "corpus").mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        flags = [f"-max_total_time={seconds}", f"-max_len={max_bytes}", f"-artifact_prefix={folder}/failed-"]
        flags += ["-seed=1", "-timeout=10", "-rss_limit_mb=4096"]
        if tokens:
            lines = ('"' + "".join(f"\\x{byte:02x}" for byte in token) + '"\n' for token in tokens)
            (folder / "tokens").write_text("".join(lines))
            flags.append(f"-dict={folder / 'tokens'}")
        arguments = target.__module__, target.__name__, ",".join(instrument), *flags, corpus
        child = subprocess.run(
            [sys.executable, "-m", __name__, *arguments],
            cwd=REPOSITORY,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        inputs = [path.read_bytes() for path in folder.glob("failed-*")]
    assert child.returncode == 0, f"{target.__name__} failed on {inputs}:\n{child.stdout[-6000:]}"
    print(child.stdout[-300:])


def _run(module, function, instrument, *flags):
    import atheris

    with atheris.instrument_imports(include=instrument.split(",")):
        target = getattr(importlib.import_module(module), function)
    target(b"")  # so that what it starts on first use does not count as an input's time
    atheris.Setup([sys.argv[0], *flags], target)
    atheris.Fuzz()


if __name__ == "__main__":
    _run(*sys.argv[1:])
