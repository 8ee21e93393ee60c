import sys
from types import SimpleNamespace

import pytest

from kvrelay_cli import main
from kvrelay_cli.commands import serve


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Runs `kvrelay ROLE MODEL ...` as far as the role's entry point, and gives its config or settings."""
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(main, "configure_logging", lambda *_: None)
    configs = []
    for package in ("kvrelay_router", "kvrelay_decode"):
        monkeypatch.setitem(
            sys.modules, f"{package}.main", SimpleNamespace(run=lambda config, *_: configs.append(config))
        )
    monkeypatch.setattr(serve, "serve", configs.append)

    def run(role, *flags, yaml=None, model=(str(tmp_path),), **variables):
        if yaml is not None:
            (tmp_path / "options.yaml").write_bytes(yaml if isinstance(yaml, bytes) else yaml.encode())
            flags = (*flags, "--config", str(tmp_path / "options.yaml"))
        monkeypatch.setattr(sys, "argv", ["kvrelay", role, *model, *flags])
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        with pytest.raises(SystemExit) as exit_:
            main.main()
        if exit_.value.code:
            raise ValueError(exit_.value.code)
        return configs.pop()

    return run
