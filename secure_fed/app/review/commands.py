"""Declare the commands `plan`, `audit` and `attack`."""

from pathlib import Path
from typing import Annotated

import typer

from secure_fed.app import logs
from secure_fed.app.options import (
    AsJson,
    Force,
    Overrides,
    Plugins,
    StudyFile,
    epsilons_in,
    print_json,
    study_from,
)
from secure_fed.errors import InputError
from secure_fed.extras import require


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
            help="Read the sites' rows, to check a network's bounds or count a regression's rows.",
        ),
    ] = False,
    epsilon: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Predict the widths of analyses' intervals at each ε."),
    ] = None,
) -> None:
    """Show what will leave each party, to whom, and at what ε. Only --trial reads data."""
    from secure_fed.reports.widths import expected_widths, has_intervals
    from secure_fed.study.study import at_epsilon

    _refuse_to_replace(html, force=force)
    loaded = study_from(study, overrides)
    compiled = loaded.compiled.plan
    if epsilon and not has_intervals(compiled):
        raise InputError(
            f"--epsilon predicts the intervals of statistics, glm and cox, and {compiled.method} "
            "has none; run `secure-fed sweep` to see what each ε costs it"
        )
    tried = [at_epsilon(loaded, e).compiled.plan for e in epsilons_in(epsilon)] if epsilon else []
    if trial:
        from secure_fed.app.review.trial import try_sites

        try_sites(compiled)
    if html:
        from secure_fed.reports.approval import write_summary

        write_summary(compiled, html)
        if not as_json:
            print(f"Wrote {html}, for study {compiled.digest.hex()}")
            return
    from secure_fed.reports.plan_summary import as_text, make_plan

    made = make_plan(compiled, expected_widths(tried or [compiled]))
    if as_json:
        print_json(made)
    else:
        print(as_text(made))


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
    """Verify a run's logs, and show what each site sent. Exits with 1 if a log is broken."""
    from secure_fed.audit import verify
    from secure_fed.audit.result import PassedAudit
    from secure_fed.reports.audit import as_text, write_audit_page

    _refuse_to_replace(html, force=force)
    if overrides and study is None:
        raise InputError("--set changes your own copy of the study; give that with --study")
    own_copy = study_from(study, overrides) if study else None
    result = verify.audit(folder, study=own_copy, plugins=plugins or ())
    if html:
        write_audit_page(result, html)
    if as_json:
        print_json(result)
    elif isinstance(result, PassedAudit):
        print(as_text(result))
    if not result.ok:
        logs.log.error("the audit failed: %s", result.problem)
        raise typer.Exit(1)


def attack(
    study: StudyFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder. It will hold real rows.")],
    overrides: Overrides = None,
) -> None:
    """Attack the study in simulation, with and without its protections."""
    compiled = study_from(study, overrides, with_data=True).compiled.plan
    require("networks", "attack")
    from secure_fed.app.review.attack import run_attacks
    from secure_fed.plan.analysis import Analysis

    findings = run_attacks(compiled, out)
    worked, through = (
        sum(f.succeeded(f.trials[arm]) for f in findings) for arm in ("control", "defended")
    )
    print(f"Of {len(findings)} attacks, {worked} succeed on controls, and {through} when defended.")
    rows = ". It holds real rows: keep it as you keep the data."
    rows *= not isinstance(compiled.declaration, Analysis)
    print(f"Report: {out / 'report.html'}{rows}")


COMMANDS = (plan, audit, attack)
