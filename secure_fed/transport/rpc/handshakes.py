"""Count and log failed TLS handshakes.

gRPC reports neither a failure nor an address. But it asks for our certificate as each handshake
begins, so a connection that then makes no call has failed.
"""

import asyncio
import logging
import threading

import grpc

_LONGEST_WAIT = 10.0  # also the least time between two lines, at the default deadlines

log = logging.getLogger("secure_fed")


class Handshakes:
    """Counts the connections that have made no call yet, in this interval and the last."""

    def __init__(self) -> None:
        self._lock, self._new, self._old = threading.Lock(), 0, 0
        self._own, self._next = (b"", b""), b""

    def credentials(self, key: bytes, certificate: bytes, pinned: bytes) -> grpc.ServerCredentials:
        """Return credentials for mutual TLS that trust only the `pinned` certificates."""
        self._own = key, certificate
        own = grpc.ssl_server_certificate_configuration([(key, certificate)], pinned)
        return grpc.dynamic_ssl_server_credentials(own, self._begun, True)  # type: ignore[arg-type]

    def trust(self, pinned: bytes) -> None:
        """Trust these certificates in place of the earlier ones, from the next handshake on."""
        with self._lock:
            self._next = pinned

    def _begun(self) -> grpc.ServerCertificateConfiguration | None:
        """Count a handshake. Returning None tells gRPC to keep its certificates."""
        with self._lock:
            self._new += 1
            pinned, self._next = self._next, b""
        return grpc.ssl_server_certificate_configuration([self._own], pinned) if pinned else None

    def called(self) -> None:
        """Note that a call has come, which means that one handshake succeeded."""
        with self._lock:
            if self._old:
                self._old -= 1
            elif self._new:
                self._new -= 1

    async def report(self, silence: float) -> None:
        """Keep logging how many connections have gone a whole interval without a call."""
        while True:
            await asyncio.sleep(min(silence, _LONGEST_WAIT))
            with self._lock:
                failed, self._old, self._new = self._old, self._new, 0
            if failed:
                log.warning(
                    "connections that ended in the TLS handshake, or made no call: %d. gRPC gives "
                    "no address or cause; it may be a card that is not enrolled or has expired, a "
                    "site's check of the route, or a scan. `secure-fed doctor` at a site says why",
                    failed,
                    extra={"event": "handshake failed", "connections": failed},
                )
