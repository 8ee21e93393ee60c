"""Who may read a worker's /metrics from loopback. tests/helm/deploy asks from another address."""

import http.client
from contextlib import closing

import pytest

from kvrelay_worker.server.probes import Probes


@pytest.mark.parametrize(
    ("key", "given", "status"), [("", None, 200), ("k", "k", 200), ("k", None, 401), ("k", "é", 401)]
)
def test_once_a_key_is_set_loopback_needs_it_too(key, given, status):
    probes = Probes("127.0.0.1", 0, key)
    probes.start()
    with probes.server as server:

        def get(path):
            with closing(http.client.HTTPConnection(*server.server_address, timeout=60)) as client:
                client.request("GET", path, headers={"Authorization": f"Bearer {given}"} if given else {})
                return client.getresponse().status

        statuses = get("/metrics"), get("/live")
        probes.stop()
    assert statuses == (status, 200)
