"""What both consoles share: the app, its login, its server, and the serving of a run's files."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import jinja2
from flask import Flask, abort, g, redirect, render_template, request, send_file, url_for
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from waitress.server import BaseWSGIServer, create_server
from werkzeug.exceptions import HTTPException

from secure_fed.app.console.accounts import SHORTEST_PASSWORD, Accounts
from secure_fed.app.console.guard import Guard
from secure_fed.app.standing.inbox_text import moment
from secure_fed.app.status.reading import read_status
from secure_fed.app.status.record import Status
from secure_fed.consortium.processes import one_line
from secure_fed.consortium.settings import ServiceKeys
from secure_fed.consortium.studies import PLAN_PAGE
from secure_fed.errors import InputError, SecureFedError
from secure_fed.text import counted, duration, sentence
from secure_fed.transport.rpc.route import Address

PAGE_SIZE = 100

_LARGEST_REQUEST = 2**16
# A report gets an origin of its own, so that nothing in it could act as the console.
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_ERRORS = {
    403: "This form is out of date, or did not come from this console, so nothing was done.",
    404: "There is no such page. A proposal that came to nothing is forgotten after a while.",
}

log = logging.getLogger("secure_fed")


def make_console(
    keys: ServiceKeys,
    party: str,
    menu: Sequence[tuple[str, str]],
    on_every_page: Callable[[], Mapping[str, object]],
) -> Flask:
    """Return an app with the login's pages. `menu` has each section's endpoint and title."""
    app = Flask("secure_fed.app.console", root_path=str(Path(__file__).parent))
    app.config["MAX_CONTENT_LENGTH"] = _LARGEST_REQUEST
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.undefined = jinja2.StrictUndefined
    app.jinja_env.filters |= {"moment": moment, "sentence": sentence, "duration": duration}
    app.jinja_env.filters |= {"counted": counted, "number": lambda value: f"{value:,.6g}"}
    guard, home = Guard(app, Accounts(keys.state), keys.console_url), menu[0][0]
    app.jinja_env.globals |= {"party": party, "menu": menu, "form_token": guard.form_token}

    @app.context_processor
    def shared() -> dict[str, object]:
        if g.session is None:
            return {"user": None, "notices": []}
        notices: list[tuple[str, bool]] = []
        if "X-Refresh" not in request.headers:
            notices, g.session.notices = g.session.notices, []
        return {"user": g.session.name, "notices": notices, **on_every_page()}

    @app.route("/login", methods=["GET", "POST"])
    def login() -> ResponseReturnValue:
        name, problem = request.form.get("name", "").strip(), ""
        if request.method == "POST":
            try:
                guard.log_in(name, request.form.get("password", ""))
            except InputError as error:
                problem = str(error)
        if g.session and not problem:
            return redirect(url_for(home), 303)
        has_accounts = bool(guard.accounts.hashes())
        page = render_template("login.html", name=name, problem=problem, has_accounts=has_accounts)
        return page, 401 if problem else 200

    @app.post("/logout")
    def logout() -> ResponseReturnValue:
        guard.log_out()
        return redirect(url_for("login"), 303)

    @app.route("/account", methods=["GET", "POST"])
    def account() -> ResponseReturnValue:
        if request.method != "POST":
            return render_template("account.html", shortest=SHORTEST_PASSWORD)

        def change() -> str:
            name, new = g.session.name, request.form.get("new", "")
            guard.check_password(name, request.form.get("old", ""))
            if new != request.form.get("again"):
                raise InputError("the two new passwords differ")
            guard.accounts.set_password(name, new)
            guard.log_in(name, new)
            return "Your password is changed."

        return acted(change, url_for("account"))

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> ResponseReturnValue:
        text = _ERRORS.get(error.code or 0, "The console could not do that.")
        return render_template("error.html", text=text, home=home), error.code or 500

    @app.errorhandler(SecureFedError)
    @app.errorhandler(OSError)
    def failed(error: Exception) -> ResponseReturnValue:
        text = f"{sentence(one_line(error))}." if g.session else "The console cannot be used now."
        return render_template("error.html", text=text, home=home), 500

    return app


def acted(action: Callable[[], str], then: str) -> ResponseReturnValue:
    """Carry out a form's action, and go to a page that says what came of it."""
    try:
        notice = action(), False
    except InputError as error:
        notice = f"{sentence(one_line(error))}.", True
    g.session.notices.append(notice)
    return redirect(then, 303)


def page_number() -> int:
    """Return which page of a long list is asked for, from 0."""
    return min(max(request.args.get("page", 0, int), 0), 10**6)


def plan_sections(folder: Path) -> Markup | None:
    """Return a study's plan in plain words. Its check rendered it, and escaped all text in it."""
    path = folder / PLAN_PAGE
    return Markup(path.read_text(encoding="utf-8")) if path.exists() else None  # noqa: S704


def run_status(folder: Path) -> Status | None:
    """Return what `secure-fed status` shows, or None if the run has written too little yet."""
    try:
        return read_status(folder)
    except (InputError, FileNotFoundError):
        return None


def run_file(files: Mapping[str, Path], name: str) -> ResponseReturnValue:
    """Serve one of these files: a page in a sandbox, and anything else as a download."""
    if name not in files:
        abort(404)
    is_page = name.endswith(".html")
    kind = "text/html" if is_page else "application/octet-stream"
    response = send_file(files[name], kind, as_attachment=not is_page)
    response.headers["Content-Security-Policy"] = f"{_REPORT_POLICY}; frame-ancestors 'none'"
    return response


@contextmanager
def serving(app: Flask, where: str, file: Path) -> Iterator[None]:
    """Serve a console from threads of this process, and log its address."""
    address = Address.parse(where)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        server = create_server(
            app,
            host="127.0.0.1" if address.host == "localhost" else address.host,
            port=address.port,
            ident="secure-fed",
            max_request_body_size=_LARGEST_REQUEST,
            asyncore_use_poll=True,
        )
    except (OSError, ValueError):
        server = None
    if not isinstance(server, BaseWSGIServer):
        raise InputError(
            f"the console cannot listen on {where}: it is in use, or is not one address of this "
            f"machine; change console in {file}"
        )
    threading.Thread(target=server.run, daemon=True).start()
    host = address.host if address.host == "::1" else "127.0.0.1"
    port = int(server.effective_port)  # type: ignore[attr-defined]
    url = f"http://{Address(host, port)}/"
    log.info("the console is at %s", url, extra={"event": "console", "url": url})
    yield
