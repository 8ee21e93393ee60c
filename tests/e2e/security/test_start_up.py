"""What would leave a role open, or unable to talk, stops it before it looks for its model."""

import json
import subprocess

import pytest

from kvrelay_cli.commands.roles import check_perimeter
from kvrelay_cli.options.settings import Settings
from kvrelay_core.errors import StartupError
from testing.certificates import issue, make_authority
from testing.servers import KVRELAY, clean_environment


@pytest.mark.parametrize("role", ["router", "decode"])
def test_a_role_beyond_loopback_needs_the_secret(role, tmp_path):
    command = [*KVRELAY, role, str(tmp_path), "--host=0.0.0.0", "--log-format=json"]
    ended = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert ended.returncode == 1
    assert "Set KVRELAY_CLUSTER_SECRET" in json.loads(ended.stderr)["message"]


@pytest.mark.parametrize("host", ["::", "10.0.0.7", "localhost.example.com"])
def test_only_loopback_may_go_without(host):
    for allowed in ({"host": "::1"}, {"host": "localhost"}, {}, {"host": host, "cluster-secret": "s"}):
        check_perimeter(Settings(allowed))
    with pytest.raises(StartupError, match="beyond loopback"):
        check_perimeter(Settings({"host": host}))


def test_a_second_secret_needs_a_first():
    with pytest.raises(StartupError, match="no first"):
        check_perimeter(Settings({"accepted-cluster-secret": "s"}))


@pytest.mark.needs("openssl")
@pytest.mark.parametrize(
    ("options", "damage", "cause"),
    [
        ({"name": "other"}, None, "Hostname mismatch"),
        ({"usage": "serverAuth"}, None, "purpose"),
        ({}, lambda folder: (folder / "tls.key").unlink(), "No such file"),
        ({}, lambda folder: (folder / "tls.key").write_text("junk"), "PEM lib"),
        ({}, make_authority, "verify failed"),
    ],
)
def test_certificates_that_a_peer_would_refuse_stop_start_up(authority, tmp_path, options, damage, cause):
    issue(authority, tmp_path, **options)
    if damage:
        damage(tmp_path)
    with pytest.raises(StartupError, match=cause):
        check_perimeter(Settings({"cluster-tls": str(tmp_path)}))
