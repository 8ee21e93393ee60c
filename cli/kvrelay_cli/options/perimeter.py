"""Refuses to start a role that would be open to the network."""

from kvrelay_cli.options.settings import Settings
from kvrelay_core.errors import StartupError
from kvrelay_rpc.addresses import is_loopback
from kvrelay_rpc.tls import ClusterTls


def check_perimeter(settings: Settings) -> None:
    """Before the model is loaded, so that a mistake costs no minutes."""
    host = settings.get("host", "127.0.0.1")
    if settings.get("cluster-secret") is None:
        if settings.get("accepted-cluster-secret") is not None:
            raise StartupError(
                "KVRELAY_ACCEPTED_CLUSTER_SECRET is a second secret, and there is no first. "
                "Set KVRELAY_CLUSTER_SECRET too."
            )
        if not is_loopback(host):
            raise StartupError(
                f"--host {host} is beyond loopback, and without a cluster secret whoever reaches a worker "
                "can use it and read its KV. Set KVRELAY_CLUSTER_SECRET to the same value for every router "
                "and worker; `openssl rand -hex 32` makes one."
            )
    if (folder := settings.get("cluster-tls")) is not None:
        ClusterTls(folder)
