"""The pages of a node's console, which are written for a site's privacy officer."""

from collections import deque
from pathlib import Path

from flask import Flask, abort, g, render_template, request, url_for
from flask.typing import ResponseReturnValue

from secure_fed.app.console import web
from secure_fed.app.standing.inbox_text import change_in_words
from secure_fed.audit.result import PassedAudit
from secure_fed.audit.verify import audit
from secure_fed.clients.node.comparison import compare, near_repeats
from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.items import ACTIVE, Item
from secure_fed.clients.node.journal import JournalEntry
from secure_fed.clients.node.link import NodeLink
from secure_fed.clients.policy import load_policy
from secure_fed.clients.run_store import LEDGER_FILE
from secure_fed.errors import InputError
from secure_fed.study.live import read_live

_MENU = (
    ("inbox", "Inbox"),
    ("runs", "Runs"),
    ("budget", "Budget"),
    ("members", "Members"),
    ("log", "Log"),
)
_RESULTS = (".html", ".csv", ".toml", ".safetensors")


def node_console(inbox: Inbox, link: NodeLink) -> Flask:
    """Return the console of a node."""

    def on_every_page() -> dict[str, object]:
        waiting = sum(item.state == "waiting" for item in inbox.store.open())
        name = inbox.consortium.name
        return {"consortium_name": name, "waiting": waiting, "trouble": link.trouble}

    app = web.make_console(inbox.keys, inbox.name, _MENU, on_every_page)
    _add_lists(app, inbox)
    _add_proposals(app, inbox)
    _add_actions(app, inbox)
    return app


def _add_lists(app: Flask, inbox: Inbox) -> None:
    @app.get("/", endpoint="inbox")
    def waiting() -> str:
        page, unbegun = web.page_number(), [i for i in inbox.store.open() if not i.began]
        closed = [i for i in inbox.store.latest() if not i.began and i.state not in ACTIVE]
        undecided = [item for item in unbegun if item.state in ("waiting", "checking")]
        return render_template(
            "node/inbox.html",
            undecided=[(item, bool(near_repeats(inbox, item))) for item in undecided],
            approved=[item for item in unbegun if item.state == "approved"],
            closed=closed[page * web.PAGE_SIZE :][: web.PAGE_SIZE],
            page=page,
            has_more=len(closed) > (page + 1) * web.PAGE_SIZE,
        )

    @app.get("/runs")
    def runs() -> str:
        page, begun = web.page_number(), [item for item in inbox.store.latest() if item.began]
        over = [item for item in begun if item.state not in ACTIVE]
        return render_template(
            "node/runs.html",
            going=[(i, read_live(inbox.run_folder(i))) for i in begun if i.state in ACTIVE],
            over=over[page * web.PAGE_SIZE :][: web.PAGE_SIZE],
            page=page,
            has_more=len(over) > (page + 1) * web.PAGE_SIZE,
        )

    @app.get("/budget")
    def budget() -> str:
        items = {inbox.charge_of(i).folder: i for i in inbox.store.latest() if i.outline}
        rules = inbox.keys.rules
        return render_template(
            "node/budget.html", balances=inbox.balances(), items=items, rules=rules
        )

    @app.get("/members")
    def members() -> str:
        return render_template("members.html", consortium=inbox.consortium, online=None)

    @app.get("/log")
    def log() -> str:
        page, problem = web.page_number(), ""
        entries = deque[JournalEntry](maxlen=(page + 1) * web.PAGE_SIZE)
        try:
            entries.extend(inbox.journal.verified(inbox.consortium))
        except InputError as error:
            problem = str(error)
        return render_template(
            "node/log.html",
            entries=list(reversed(entries))[page * web.PAGE_SIZE :],
            count=entries[-1].number if entries else 0,
            problem=problem,
            page=page,
            has_more=bool(entries) and entries[0].number > 1,
        )


def _item(inbox: Inbox, id_: str) -> Item:
    return inbox.store.get(id_) or abort(404)


def _results(inbox: Inbox, item: Item) -> dict[str, Path]:
    folder = inbox.run_folder(item)
    files = sorted(folder.rglob("*")) if item.state not in ACTIVE else []
    return {file.relative_to(folder).as_posix(): file for file in files if file.suffix in _RESULTS}


def _add_proposals(app: Flask, inbox: Inbox) -> None:
    @app.get("/proposals/<id_>")
    def proposal(id_: str) -> str:
        item = _item(inbox, id_)
        folder, change = inbox.run_folder(item), item.state != "refused" and item.change
        return render_template(
            "node/proposal.html",
            item=item,
            comparison=compare(inbox, item),
            balance=next((each for each in inbox.balances() if each.dataset == item.dataset), None),
            plan=web.plan_sections(folder.parent),
            change=list(change_in_words(change, inbox.consortium)) if change else [],
            status=web.run_status(folder) if item.state == "running" else None,
            has_ledger=(folder / LEDGER_FILE).exists(),
            files=list(_results(inbox, item)),
        )

    @app.get("/proposals/<id_>/sent")
    def sent(id_: str) -> str:
        item = _item(inbox, id_)
        if not (inbox.run_folder(item) / LEDGER_FILE).exists():
            abort(404)
        found = audit(inbox.run_folder(item), plugins=load_policy(inbox.keys.policy).plugins)
        traffic = found.sites[inbox.name] if isinstance(found, PassedAudit) else None
        return render_template("node/sent.html", item=item, audit=found, traffic=traffic)

    @app.get("/proposals/<id_>/files/<path:name>")
    def file(id_: str, name: str) -> ResponseReturnValue:
        return web.run_file(_results(inbox, _item(inbox, id_)), name)


def _add_actions(app: Flask, inbox: Inbox) -> None:
    @app.post("/proposals/<id_>/<any(approve, decline, withdraw, check):action>")
    def act(id_: str, action: str) -> ResponseReturnValue:
        _item(inbox, id_)
        by, reason = f"{g.session.name} (console)", request.form.get("reason", "")

        def carry_out() -> str:
            if action == "approve":
                what = "takes effect" if inbox.approve(id_, by).change else "begins"
                return f"You approved this. It {what} once every other site has approved it too."
            if action == "decline":
                inbox.decline(id_, by, reason)
                return "You declined this. Its author is told so, but not by whom or why."
            if action == "withdraw":
                inbox.withdraw(id_, by, reason)
                return "This site has withdrawn, and sends nothing more in this run."
            inbox.check_again(id_)
            return "The node is checking the data again."

        return web.acted(carry_out, url_for("proposal", id_=id_))
