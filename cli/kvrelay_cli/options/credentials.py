"""The cluster's credentials, for a command that dials workers and has no role's config."""

from kvrelay_cli.options.settings import Settings
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import ClusterTls


def cluster_credentials(settings: Settings) -> ClusterCredentials:
    folder = settings.get("cluster-tls")
    tls = ClusterTls(folder, settings.get("cluster-tls-mode", "require")) if folder else None
    return ClusterCredentials(settings.get("cluster-secret", ""), tls=tls)
