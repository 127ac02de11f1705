"""All that stands between a request and a console's pages.

1. The host name must be a loopback name, or the one configured address. A web page that rebinds its
   own name to this machine still sends its own name, and is refused.
2. A request that changes anything is a POST. It must come from the console's own origin, and carry
   a secret that only the console's own pages hold.
3. Every page but the login needs a session. Sessions live in this process, so logging out, a new
   password or a restart ends them.
4. A page may load and send nothing but to the console, and may not be framed.
"""

import hmac
import logging
import secrets
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from flask import Flask, Response, abort, g, redirect, request, url_for
from werkzeug.security import check_password_hash, generate_password_hash
from werkzeug.wrappers import Response as AnyResponse

from secure_fed.app.console.accounts import Accounts
from secure_fed.errors import InputError
from secure_fed.transport.rpc.admission import Allowance

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_IDLE_SECONDS, _LONGEST_SECONDS = 3600, 12 * 3600
_MOST_SESSIONS = 200
_TRIES_AT_ONCE, _TRIES_A_SECOND = 5, 1 / 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; img-src 'self' data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

log = logging.getLogger("secure_fed")


@dataclass
class Session:
    """One login. `notices` are shown once, on the next page, each with whether it is an error."""

    name: str
    password_hash: str
    began: float = field(default_factory=time.time)
    last_used: float = field(default_factory=time.time)
    notices: list[tuple[str, bool]] = field(default_factory=list)


class Guard:
    """Checks every request of a Flask app. `url` is the console's address behind a proxy."""

    def __init__(self, app: Flask, accounts: Accounts, url: str | None) -> None:
        self.accounts, self._url = accounts, urlsplit(url.lower()) if url else None
        self._key, self._lock = secrets.token_bytes(32), threading.Lock()
        self._sessions: dict[str, Session] = {}
        self._tries: dict[str, Allowance] = {}
        self._nobody = generate_password_hash(secrets.token_hex())
        app.before_request(self._check)
        app.after_request(self._harden)

    def form_token(self) -> str:
        """Return the secret that this browser's forms must carry."""
        return hmac.new(self._key, g.cookie.encode(), "sha256").hexdigest()

    def check_password(self, name: str, password: str) -> str:
        """Return the account's hash, or raise `InputError`. A wrong name takes just as long."""
        stored = self.accounts.hashes().get(name)
        with self._lock:
            fresh = Allowance(_TRIES_AT_ONCE, _TRIES_A_SECOND)
            may_try = self._tries.setdefault(name if stored else "", fresh).spend()
        if not may_try:
            raise InputError("there were too many wrong passwords; wait a minute, and try again")
        if not check_password_hash(stored or self._nobody, password) or not stored:
            who = name if stored else "an unknown name"
            log.warning("a wrong password was given for %s", who, extra={"event": "login failed"})
            raise InputError("the name or the password is wrong")
        self._tries.pop(name, None)
        return stored

    def log_in(self, name: str, password: str) -> None:
        """Begin a session under a new cookie, or raise `InputError`."""
        g.session, g.cookie = Session(name, self.check_password(name, password)), _new_cookie()
        with self._lock:
            self._sessions[g.cookie] = g.session
            for oldest in list(self._sessions)[:-_MOST_SESSIONS]:
                del self._sessions[oldest]
        log.info("%s logged in to the console", name, extra={"event": "login"})

    def log_out(self) -> None:
        """End this session."""
        with self._lock:
            self._sessions.pop(g.cookie, None)
        g.session, g.cookie = None, _new_cookie()

    def _check(self) -> AnyResponse | None:
        g.session, origin = None, self._own_origin()
        if origin is None:
            abort(
                Response(
                    "This console does not answer to that host name.\n", 421, mimetype="text/plain"
                )
            )
        g.cookie = request.cookies.get(_cookie_name()) or _new_cookie()
        g.session = self._session()
        if request.method not in ("GET", "HEAD"):
            given = request.form.get("token", "").encode()
            is_own = request.headers.get("Origin", origin) == origin
            is_own &= request.headers.get("Sec-Fetch-Site", "none") in ("same-origin", "none")
            if not (is_own and hmac.compare_digest(given, self.form_token().encode())):
                abort(403)
        if g.session is None and request.endpoint not in ("login", "static"):
            return redirect(url_for("login"), 303)
        return None

    def _own_origin(self) -> str | None:
        host = request.headers.get("Host", "").lower()
        if self._url and host == self._url.netloc:
            return f"https://{host}"
        name, colon, port = host.rpartition(":")
        name = name if colon and port.isdecimal() else host
        is_loopback = name.removeprefix("[").removesuffix("]") in _LOOPBACK
        return f"http://{host}" if is_loopback else None

    def _session(self) -> Session | None:
        session, now = self._sessions.get(g.cookie), time.time()
        if (
            session is None
            or now > min(session.last_used + _IDLE_SECONDS, session.began + _LONGEST_SECONDS)
            or self.accounts.hashes().get(session.name) != session.password_hash
        ):
            return None
        if "X-Refresh" not in request.headers:  # a page that updates itself is not a person
            session.last_used = now
        return session

    def _harden(self, response: Response) -> Response:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        response.headers["Cache-Control"] = "no-store"
        is_new = "cookie" in g and g.cookie != request.cookies.get(_cookie_name())
        if is_new and request.endpoint in ("login", "logout"):
            secure = (self._own_origin() or "").startswith("https:")
            response.set_cookie(
                _cookie_name(), g.cookie, secure=secure, httponly=True, samesite="Strict"
            )
        return response


def _new_cookie() -> str:
    return secrets.token_urlsafe(32)


def _cookie_name() -> str:
    """Name the cookie by its port, since a browser shares cookies among a host's ports."""
    port = request.headers.get("Host", "").rpartition(":")[2]
    return f"secure-fed-{port if port.isdecimal() else 0}"
