"""`secure-fed plan --trial` runs one real step for each site whose rows are on this machine."""

import sys

from secure_fed.clients.dataset import load_site_data
from secure_fed.data.rows import ArrayRows
from secure_fed.errors import InputError, Problems
from secure_fed.plan.plan import Plan
from secure_fed.runtime.readiness import check_ready, is_reviewed, needs_trial, reviews_of


def try_sites(plan: Plan) -> None:
    """Try each site's rows, and raise `InputError` if a site would have to sit the run out.

    The findings go to stderr, so that the output of `--json` stays valid.
    """
    if not (needs_trial(plan) or is_reviewed(plan)):
        print("No trial is needed: the study has DP, or trains no extractor.", file=sys.stderr)
        return
    sources = {name: site.source for name, site in plan.sites.items() if site.source is not None}
    if not sources:
        raise InputError(
            "--trial needs a site's rows; set its sites.NAME.path, or run "
            "`secure-fed doctor STUDY --data FILE` at the site"
        )
    check_ready(plan)
    problems = Problems()
    for name, source in sources.items():
        with problems.gather(f"site {name}: "):
            rows = load_site_data(plan, name, source).train
            for found in _findings(plan, name, rows):
                print(f"site {name}: {found}", file=sys.stderr)
    problems.raise_any()


def _findings(plan: Plan, name: str, rows: ArrayRows) -> list[str]:
    if is_reviewed(plan):
        return [line for line, _ in reviews_of(plan, rows)]
    from secure_fed.runtime.rehearsal import check_bounds  # it imports torch

    return [check_bounds(plan, name, rows)]
