"""Certificates in the form that cert-manager gives them, mounted and renewed as the kubelet does it."""

import socket
import ssl
from contextlib import closing

import pytest

from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import CLUSTER_NAME, ClusterTls
from testing.certificates import issue_as_cert_manager, mount_secret
from testing.kv_nodes import Node
from testing.servers import wait_until
from tests.e2e.security.test_peers import over_grpc, over_kv

pytestmark = [pytest.mark.slow, pytest.mark.needs("openssl")]


def works(one, other):
    one, other = (ClusterCredentials("s", tls=tls) for tls in (one, other))
    return all(admits(*pair) for admits in (over_grpc, over_kv) for pair in ((one, other), (other, one)))


def test_a_pod_that_has_the_renewal_works_with_one_that_does_not_yet(authority, tmp_path):
    root, first = (authority / "ca.crt").read_bytes(), issue_as_cert_manager(authority)
    early, late = (ClusterTls(mount_secret(tmp_path / name, root, *first)) for name in ("early", "late"))
    with closing(Node(credentials=ClusterCredentials("s", tls=early))) as running:
        key, chain = issue_as_cert_manager(authority, algorithm="ECDSA")
        mount_secret(tmp_path / "early", root, key, chain)
        connection = socket.create_connection(("127.0.0.1", running.port))
        with late.current().client.wrap_socket(connection, server_hostname=CLUSTER_NAME) as secured:
            assert secured.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(chain.decode())
    assert works(early, late)


@pytest.mark.parametrize("knows_root", [True, False])
def test_the_issuer_may_be_an_intermediate(authority, tmp_path, knows_root):
    """ca.crt is then the last certificate in the issuer's own Secret, which need not be a root."""
    issuer_key, issuer = issue_as_cert_manager(authority, algorithm="ECDSA", kind="authority")
    (tmp_path / "ca.key").write_bytes(issuer_key)
    (tmp_path / "ca.crt").write_bytes(issuer)
    key, leaf = issue_as_cert_manager(tmp_path, algorithm="ECDSA")
    trusted = (authority / "ca.crt").read_bytes() if knows_root else issuer
    tls = ClusterTls(mount_secret(tmp_path / "tls", trusted, key, leaf + issuer))
    assert works(tls, tls)


def test_a_renewal_from_a_clock_that_is_ahead_is_taken_up_once_it_is_valid(authority, tmp_path, caplog):
    root, first = (authority / "ca.crt").read_bytes(), issue_as_cert_manager(authority, algorithm="ECDSA")
    tls = ClusterTls(mount_secret(tmp_path, root, *first))
    key, chain = issue_as_cert_manager(authority, algorithm="ECDSA", starts_in_s=3)
    mount_secret(tmp_path, root, key, chain)
    assert tls.current().chain == first[1]
    wait_until(lambda: tls.current().chain == chain, "the renewal", 10)
    assert caplog.text.count("not yet valid") == 1
