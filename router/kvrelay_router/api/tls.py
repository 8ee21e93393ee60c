"""TLS for clients, on the HTTP port and on the gRPC port alike, from vLLM's --ssl- flags."""

import logging
import ssl

import grpc

from kvrelay_core.config import ClientTlsConfig
from kvrelay_core.errors import StartupError

logger = logging.getLogger(__name__)


class ClientTls:
    """The server's certificate. It is renewed in place, so each new connection rereads its files."""

    def __init__(self, config: ClientTlsConfig) -> None:
        self._config = config
        try:
            self._seen = self._loaded = self._read()
            self._context = self._load()
        except OSError as error:
            raise StartupError(
                f"Cannot serve TLS: {error}. Give --ssl-certfile a PEM certificate, --ssl-keyfile its "
                "unencrypted key, and check any --ssl-ca-certs and --ssl-ciphers."
            ) from None

    def http_context(self) -> ssl.SSLContext:
        def use_newest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            self._refresh()
            connection.context = self._context

        self._context.sni_callback = use_newest  # OpenSSL calls it even if the client names no host
        return self._context

    def grpc_credentials(self) -> grpc.ServerCredentials:
        def newest() -> grpc.ServerCertificateConfiguration:
            self._refresh()
            chain, key, authorities = self._loaded
            return grpc.ssl_server_certificate_configuration([(key, chain)], authorities or None)

        return grpc.dynamic_ssl_server_credentials(
            newest(), newest, require_client_authentication=self._config.ssl_cert_reqs == ssl.CERT_REQUIRED
        )

    def _refresh(self) -> None:
        try:
            if (contents := self._read()) != self._seen:
                self._seen = contents
                self._context, self._loaded = self._load(), contents
                logger.info("Loaded the renewed certificate in %s.", self._config.ssl_certfile)
        except OSError as error:
            logger.warning("Keeping the earlier certificate, since the new files fail: %s.", error)

    def _read(self) -> list[bytes]:
        config = self._config
        files = (config.ssl_certfile, config.ssl_keyfile or config.ssl_certfile, config.ssl_ca_certs)
        return [file.read_bytes() if file else b"" for file in files]

    def _load(self) -> ssl.SSLContext:
        config, context = self._config, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Without a password, OpenSSL would ask the terminal for an encrypted key's.
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
        if config.ssl_ciphers:
            context.set_ciphers(config.ssl_ciphers)
        return context
