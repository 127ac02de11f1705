"""Show a party's status on a terminal."""

from collections.abc import Iterator

from secure_fed.app.status.reading import NO_ANSWER, NOT_TOLD, dropout_counts
from secure_fed.app.status.record import Status
from secure_fed.protocols.blame import LEFT_OUT, ON_TRIAL, SET_ASIDE
from secure_fed.protocols.errors import Code
from secure_fed.text import counted, duration, printable

_CAUSES = {
    NO_ANSWER: "no answer in time: it was stopped, slow or cut off",
    NOT_TOLD: "a site is not told why",
    LEFT_OUT: "left out for an earlier fault",
    ON_TRIAL: "left out as a test, to find which site spoils totals",
    SET_ASIDE: "left out when a peer's shares were dropped",
    Code.SITTING_OUT: "it sat the step out; its own log says why",
    Code.WITHDRAWN: "it has withdrawn",
}


def as_text(status: Status) -> str:
    """Return the status as text. No text from the folder can start a line or erase one."""
    return "\n".join(printable(f"{name:<11}{text}") for name, text in _lines(status))


def _lines(status: Status) -> Iterator[tuple[str, str]]:
    yield "Party", f"site {status.party}" if status.kind == "site" else status.kind
    yield "Study", f"{status.study_digest[:16]}, {status.method}, run {status.run or 'not joined'}"
    yield "State", status.state + (f": {status.trouble}" if status.trouble else "")
    if status.round:
        step = f", step {status.step}" if status.step and status.state != "finished" else ""
        yield "Round", f"{status.round} of {status.rounds}{step}"
    else:
        yield "Round", f"none of {status.rounds} has begun"
    if status.state == "running" and status.kind != "simulation":
        yield "Connected", ", ".join(status.connected) or "nobody"
        yield "Awaited", ", ".join(status.awaited) or "nobody: this party is at work"
    for site, time in status.withdrawn.items():
        yield "Withdrawn", f"{site}, at {time}"
    failed = "that this site was told of" if status.sums_failed is None else None
    yield "Sums", f"{status.sums_opened} opened, {failed or f'{status.sums_failed} failed'}"
    if status.attempts_repeated:
        yield "Repeated", f"{counted(status.attempts_repeated, 'attempt')}, after interruptions"
    yield from _dropouts(status)
    yield "Privacy", _privacy(status)
    if status.state in ("running", "stopped"):
        left = status.seconds_left
        text = "unknown until a round is done" if left is None else f"about {duration(left)}"
        yield (
            "Time left",
            text + ", once it is started again" * (status.state == "stopped" and bool(left)),
        )


def _dropouts(status: Status) -> Iterator[tuple[str, str]]:
    if not status.dropouts:
        yield "Dropouts", "none"
    last = {(each.site, each.cause): each for each in status.dropouts}
    for (site, cause), count in dropout_counts(status).items():
        at, why = last[site, cause], _CAUSES.get(cause, f"it refused, with the code {cause}")
        when = f"{'last ' * (count > 1)}in round {at.round}, {at.step}"
        yield "Dropout", f"{site} missed {counted(count, 'sum')}, {when} ({why})"


def _privacy(status: Status) -> str:
    if status.epsilon_spent is None:
        return "no DP"
    text = (
        f"ε = {status.epsilon_spent:.3g} spent of {status.epsilon:g}, at δ = {status.delta:g}, "
        f"for each {status.unit}"
    )
    text += " of a site that was in every sum" * (status.kind != "site")
    alone = status.epsilon_if_all_collude
    return text if alone is None else f"{text}; {alone:.3g} if all other sites collude"
