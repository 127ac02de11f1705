"""The pages of the standing coordinator's console: its studies, their answers and their results."""

from flask import Flask, abort, g, render_template, url_for
from flask.typing import ResponseReturnValue

from secure_fed.app.console import web
from secure_fed.app.standing.analyst import answer_in_words
from secure_fed.coordinator.standing.register import Register, Submission
from secure_fed.protocols.messages import COORDINATOR

_MENU = (("studies", "Studies"), ("members", "Members"))


def coordinator_console(register: Register) -> Flask:
    """Return the console of the standing coordinator."""

    def on_every_page() -> dict[str, object]:
        return {"consortium_name": register.consortium.name, "waiting": 0, "trouble": None}

    def find(id_: str) -> Submission:
        return register.store.get(id_) or abort(404)

    app = web.make_console(register.keys, COORDINATOR, _MENU, on_every_page)

    @app.get("/")
    def studies() -> str:
        page = web.page_number()
        latest = register.store.latest(web.PAGE_SIZE + 1, page * web.PAGE_SIZE)
        going, listed = (map(register.status, some) for some in (register.store.open(), latest))
        return render_template(
            "coordinator/studies.html",
            going=[status for status in going if status.is_open],
            over=[status for status in list(listed)[: web.PAGE_SIZE] if not status.is_open],
            page=page,
            has_more=len(latest) > web.PAGE_SIZE,
        )

    @app.get("/members")
    def members() -> str:
        online = [site for site in register.consortium.sites if register.is_online(site)]
        return render_template("members.html", consortium=register.consortium, online=online)

    @app.get("/proposals/<id_>")
    def proposal(id_: str) -> str:
        submission = find(id_)
        folder = register.run_folder(submission)
        return render_template(
            "coordinator/study.html",
            submission=submission,
            study=register.status(submission),
            in_words=answer_in_words,
            plan=web.plan_sections(folder.parent),
            status=web.run_status(folder) if submission.state == "running" else None,
            files=list(register.results(submission)),
        )

    @app.get("/proposals/<id_>/files/<path:name>")
    def file(id_: str, name: str) -> ResponseReturnValue:
        return web.run_file(register.results(find(id_)), name)

    @app.post("/proposals/<id_>/cancel")
    def cancel(id_: str) -> ResponseReturnValue:
        def carry_out() -> str:
            register.cancel(find(id_).id, COORDINATOR, f"{g.session.name} at the coordinator")
            return "You cancelled this. Each of its sites is told."

        return web.acted(carry_out, url_for("proposal", id_=id_))

    return app
