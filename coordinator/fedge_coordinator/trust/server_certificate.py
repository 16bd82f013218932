"""The coordinator's own certificate. It lives in memory, and changes under running servers."""

import time

import grpc

from fedge.link import keys
from fedge.link.identity import BACKDATE_SECONDS
from fedge_coordinator.trust.registrar import Registrar


class ServerCertificate:
    def __init__(self, registrar: Registrar) -> None:
        self._registrar = registrar
        self._issue()

    def refresh(self) -> None:
        """Renew at two thirds of its life, when its names or roots change, or when the clock is set back."""
        is_fresh = -BACKDATE_SECONDS / 2 < time.time() - self._issued < (self.expires - self._issued) * 2 / 3
        if not is_fresh or self._made_from != (self._registrar.config, self._registrar.authority):
            self._issue()

    def credentials(self, require_client_certificate: bool) -> grpc.ServerCredentials:
        served = self._configuration

        def newer() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, self._configuration
            return None if served is before else served

        return grpc.dynamic_ssl_server_credentials(served, newer, require_client_certificate)  # type: ignore[arg-type]

    def _issue(self) -> None:
        self._made_from = config, authority = self._registrar.config, self._registrar.authority
        self._issued = time.time()
        self.expires = self._issued + config.certificate_lifetime
        key = keys.new_key()
        chain = authority.certify_server(config.names, keys.load_key(key).public_key(), config.certificate_lifetime)
        self._configuration = grpc.ssl_server_certificate_configuration(
            [(key.encode(), chain.encode())], authority.roots.encode()
        )
