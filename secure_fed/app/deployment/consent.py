"""Show a site's operator what a study will take, and get their approval of its digest."""

import logging
import sys

from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.reports.approval import summary_of
from secure_fed.reports.document import as_lines

_SHORTEST_TYPED = 8  # At the prompt, the operator has the study on the screen.
_SHORTEST_FLAG = 32  # In a script, only the digest identifies the study.

log = logging.getLogger("secure_fed")


def approve(plan: Plan, name: str, given: str | None, *, as_log: bool) -> None:
    """Show the study, and raise `InputError` unless its digest is `given` or is typed in."""
    digest = plan.digest.hex()
    lines = [*as_lines(summary_of(plan, name)), "", f"Study digest: {digest}"]
    if as_log:
        log.info("approval is needed", extra={"event": "study", "terms": lines})
    else:
        print(*lines, sep="\n", flush=True)
    shortest = _SHORTEST_FLAG
    if given is None:
        if not sys.stdin.isatty():
            raise InputError("the study needs your approval; read it, then add --approve DIGEST")
        shortest = _SHORTEST_TYPED
        print(
            f"To approve one run, type the digest's first {shortest} characters: ",
            end="",
            flush=True,
        )
        given = sys.stdin.readline()
    given = given.strip().lower()
    if len(given) < shortest or not digest.startswith(given):
        raise InputError(
            f"the approval does not match this study's digest, {digest}; if the study has changed, "
            f"read it again, and give at least {shortest} characters"
        )
