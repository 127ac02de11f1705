"""Show a site's operator what a study will take, and get their approval of its digest."""

import logging
import sys

from secure_fed.app.report.document import as_lines
from secure_fed.app.review.summary import summary_of
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan

_SHORTEST_TYPED = 8  # at the prompt, where the study is on the screen
_SHORTEST_FLAG = 32  # in a script, where the digest alone vouches for it

log = logging.getLogger("secure_fed")


def approve(plan: Plan, name: str, given: str | None, *, as_log: bool) -> None:
    """Raises `InputError` unless the digest is `given`, or is typed at the prompt."""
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
