"""`plan`, `audit` and `attack`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from secure_fed.app import logs
from secure_fed.app.options import Force, Overrides, Plugins, StudyFile
from secure_fed.errors import InputError
from secure_fed.plan.analysis import Analysis

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _refuse_to_replace(html: Path | None, *, force: bool) -> None:
    if html and html.exists() and not force:
        raise InputError(f"{html} already exists; choose another --html, or add --force")


def plan(
    study: StudyFile,
    as_json: AsJson = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page in plain words, to be signed.")
    ] = None,
    force: Force = False,
    overrides: Overrides = None,
    trial: Annotated[
        bool,
        typer.Option(
            "--trial",
            help="First try the sites' rows: a network's bounds, or how many a regression uses.",
        ),
    ] = False,
) -> None:
    """Show what will leave each party, to whom, and at what ε. Only --trial reads data."""
    from secure_fed.study.study import load_study, parse_overrides

    _refuse_to_replace(html, force=force)
    compiled = load_study(study, parse_overrides(overrides or [])).compiled.plan
    if trial:
        from secure_fed.app.review.trial import try_sites

        try_sites(compiled)
    if html:
        from secure_fed.app.review.summary import write_summary

        write_summary(compiled, html)
        if not as_json:
            print(f"Wrote {html}, for study {compiled.digest.hex()}")
            return
    from secure_fed.app.review.plan import as_text, make_plan

    made = make_plan(compiled)
    print(json.dumps(made, indent=2) if as_json else as_text(made))


def audit(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or one site's.")],
    study: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Check against your own copy of the study and its cards."
        ),
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page.")] = None,
    force: Force = False,
) -> None:
    """Verify and explain what left. Exits with 1 if a log is broken."""
    from secure_fed.app.review import audit as auditor
    from secure_fed.study.study import load_study, parse_overrides

    _refuse_to_replace(html, force=force)
    if overrides and study is None:
        raise InputError("--set changes your own copy of the study; give that with --study")
    own_copy = load_study(study, parse_overrides(overrides or [])) if study else None
    result = auditor.audit(folder, study=own_copy, plugins=plugins or ())
    if html:
        from secure_fed.app.report.page import write_page

        write_page("audit.html", html, audit=result)
    if as_json:
        print(json.dumps(result, indent=2))
    elif result["ok"]:
        print(auditor.as_text(result))
    if not result["ok"]:
        logs.log.error("the audit failed: %s", result["problem"])
        raise typer.Exit(1)


def attack(
    study: StudyFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder. It will hold real rows.")],
    overrides: Overrides = None,
) -> None:
    """Attack the study in simulation, with and without its protections."""
    from secure_fed.study.study import load_study, parse_overrides

    compiled = load_study(study, parse_overrides(overrides or []), with_data=True).compiled.plan
    from secure_fed.app.review.attack import run_attacks

    findings = run_attacks(compiled, out)
    worked, through = (
        sum(f.succeeded(f.trials[arm]) for f in findings) for arm in ("control", "defended")
    )
    print(f"Of {len(findings)} attacks, {worked} succeed on controls, and {through} when defended.")
    rows = ". It holds real rows: keep it as you keep the data."
    rows *= not isinstance(compiled.declaration, Analysis)
    print(f"Report: {out / 'report.html'}{rows}")


COMMANDS = (plan, audit, attack)
