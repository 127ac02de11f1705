"""A site's route to the coordinator, and its diagnosis when gRPC only says UNAVAILABLE."""

import base64
import http.client
import socket
import ssl
from contextlib import closing
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from secure_fed.protocols.identity import TLS_NAME, Card, fingerprint

PASSWORD_VARIABLE = "SECURE_FED_PROXY_PASSWORD"  # noqa: S105


@dataclass(frozen=True)
class Address:
    """A host's name or IP address, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse HOST:PORT or [IPV6]:PORT, or raise `ValueError`."""
        parts = urlsplit(f"//{text}")
        if not parts.hostname or parts.port is None or parts.netloc != text or "@" in text:
            raise ValueError(text)
        parts.hostname.encode("idna")
        return cls(parts.hostname, parts.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RouteError(Exception):
    """The route fails, at the `stage` "name look-up", "port", "proxy" or "TLS"."""

    def __init__(self, stage: str, cause: str, *, lasting: bool = False) -> None:
        super().__init__(cause)
        self.stage, self.lasting = stage, lasting


@dataclass(frozen=True)
class Route:
    """The way to the coordinator: direct, or through the one proxy that the operator names."""

    coordinator: Address
    proxy: Address | None = None  # an HTTP proxy; the environment's is never used
    login: str | None = field(default=None, repr=False)  # for the proxy: USER:PASSWORD

    @property
    def proxy_headers(self) -> dict[str, str]:
        """The HTTP headers for the request that opens a tunnel through the proxy."""
        if self.login is None:
            return {}
        encoded = base64.b64encode(self.login.encode(errors="surrogateescape")).decode()
        return {"Proxy-Authorization": f"Basic {encoded}"}

    @property
    def proxy_without_password(self) -> str | None:
        """The proxy's user and address, in the form that `--proxy` takes."""
        user = f"{quote(self.login.partition(':')[0], safe='')}@" if self.login else ""
        return f"{user}{self.proxy}" if self.proxy else None

    def check(self, pin: Card, seconds: float) -> None:
        """Connect as far as the coordinator's certificate, and raise `RouteError` on a fault."""
        first = self.proxy or self.coordinator
        try:
            socket.getaddrinfo(first.host, first.port)
        except OSError:
            cause = f"the name {first.host} does not resolve; check its spelling and your DNS"
            raise RouteError("name look-up", cause) from None
        with closing(http.client.HTTPConnection(first.host, first.port, timeout=seconds)) as link:
            if self.proxy:
                link.set_tunnel(self.coordinator.host, self.coordinator.port, self.proxy_headers)
            try:
                link.connect()
            except (OSError, http.client.HTTPException) as error:
                raise self._unreachable(error) from None
            self._check_certificate(link.sock, pin)

    def _unreachable(self, error: Exception) -> RouteError:
        cause = getattr(error, "strerror", None) or str(error)
        if self.proxy and cause.startswith("Tunnel connection failed: 407"):
            lack = "refuses this user and password" if self.login else "wants a password"
            fix = f"give --proxy USER@HOST:PORT, with the password in ${PASSWORD_VARIABLE}"
            return RouteError("proxy", f"the proxy {self.proxy} {lack}; {fix}", lasting=True)
        if self.proxy:
            return RouteError(
                "proxy",
                f"the proxy {self.proxy} gives no tunnel to {self.coordinator} ({cause!r:.120}); "
                "check --proxy, that it allows CONNECT to that port, and that the coordinator runs",
            )
        return RouteError(
            "port",
            f"nothing answers at {self.coordinator} ({cause}); check that the coordinator runs, "
            "its --listen address, and the firewalls, or give --proxy",
        )

    def _check_certificate(self, link: socket.socket, pin: Card) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Unverified only so that a wrong certificate can be named. It is compared just below.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        try:
            with context.wrap_socket(link, server_hostname=TLS_NAME) as secured:
                leaf = secured.getpeercert(binary_form=True) or b""
        except OSError as error:
            raise RouteError(
                "TLS",
                f"{self.coordinator} completes no TLS handshake ({error}); check that this is the "
                "coordinator's port, and that nothing in between ends TLS",
            ) from None
        if leaf != pin.der:
            raise RouteError(
                "TLS",
                f"{self.coordinator} shows the certificate {fingerprint(leaf)}, but the study pins "
                f"{pin.fingerprint}; check the address, and exempt it from TLS inspection",
                lasting=True,
            )
