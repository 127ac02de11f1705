"""Work out a party's status from its folder. This writes nothing, and needs no key or torch."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from secure_fed.app.status.record import Absence, State, Status
from secure_fed.audit.logs import MALFORMED
from secure_fed.clients.ending import read_ending
from secure_fed.clients.run_store import LEDGER_FILE, SiteProgress, read_site_progress
from secure_fed.clients.withdrawal import Withdrawal
from secure_fed.coordinator.metrics import METRICS_FILE, RunMetrics
from secure_fed.coordinator.progress import Progress, read_progress
from secure_fed.coordinator.transcript import TRANSCRIPT_FILE
from secure_fed.coordinator.withdrawals import read_notices
from secure_fed.errors import InputError
from secure_fed.ledger.chain import read_tail
from secure_fed.ledger.entries import Entry
from secure_fed.plan.plan import Plan, digest_of
from secure_fed.privacy.accounting import Use, compose, plan_privacy, uses_of
from secure_fed.protocols.history import survivors_of
from secure_fed.protocols.messages import COORDINATOR, LedgerHead, Refusal
from secure_fed.storage import CHECKPOINT_FILE, MODEL_FILE, is_locked
from secure_fed.study.binding import RUN_FILE, SIMULATION, Binding
from secure_fed.study.live import Live, read_live
from secure_fed.upgrade.logs import todays_entries
from secure_fed.upgrade.plans import plan_of_any_format

NO_ANSWER, NOT_TOLD = "silent", "unknown"


def read_run(folder: Path) -> tuple[Binding, Plan]:
    """Return whose run the folder holds, and its plan, without loading any of the study's code."""
    paths = folder / RUN_FILE, folder / COORDINATOR / RUN_FILE
    if (path := next(filter(Path.is_file, paths), None)) is None:
        lack = f"has no {RUN_FILE}" if folder.is_dir() else "is no folder"
        raise InputError(
            f"{folder} {lack}, so it holds no run; give the --out of a site, a coordinator or a "
            "simulation that has started"
        )
    binding = Binding.read(path)
    try:
        if digest_of(binding.study).hex() != binding.study_digest:
            raise ValueError
        plan = plan_of_any_format(binding.study)
        if binding.party not in (COORDINATOR, SIMULATION, *plan.sites):
            raise ValueError
    except MALFORMED:
        raise InputError(f"{path} is damaged; restore it from a backup") from None
    if path == paths[0] and binding.party not in plan.sites:
        raise InputError(f"{folder} is only a part of a run; give the folder above it")
    return binding, plan


def read_status(folder: Path) -> Status:
    """Return the status of the party whose `--out` is `folder`.

    Raises `InputError` if the folder holds no run, or is damaged.
    """
    (binding, plan), is_running = read_run(folder), is_locked(folder)
    party = binding.party
    is_site = party in plan.sites
    status = Status(
        party=party,
        kind="site" if is_site else "coordinator" if party == COORDINATOR else "simulation",
        run=binding.run,
        study_digest=binding.study_digest,
        method=plan.method,
        state="running" if is_running else "stopped",
        rounds=plan.rounds,
        unit=plan.unit,
    )
    live = read_live(folder if is_site else folder / COORDINATOR)
    try:
        (_add_site if is_site else _add_coordinator)(status, folder, plan)
    except InputError:
        raise
    except MALFORMED:
        raise InputError(f"{folder} is damaged: its files disagree with its study") from None
    _add_live(status, live)
    return status


def _add_live(status: Status, live: Live) -> None:
    if status.state in ("running", "stopped"):
        status.trouble = status.trouble or live.trouble
    if status.state == "running":
        status.connected, status.awaited = list(live.connected), list(live.awaited)
        if live.step and status.round <= live.round <= status.rounds:
            status.round, status.step = live.round, live.step


def _end(status: Status, state: State, trouble: str | None = None) -> None:
    status.state, status.trouble = state, trouble
    status.seconds_left = 0.0 if state == "finished" else None


def _conclude(status: Status, problems: Sequence[str], has_early_result: bool) -> None:
    state: State = "ended early" if has_early_result else "failed" if problems else "finished"
    _end(status, state, " ".join(problems) or None)


def _add_coordinator(status: Status, folder: Path, plan: Plan) -> None:
    own = folder / COORDINATOR
    has_begun = (own / TRANSCRIPT_FILE).exists() or (folder / METRICS_FILE).exists()
    if has_begun and not (own / CHECKPOINT_FILE).exists():
        raise InputError(f"{own / CHECKPOINT_FILE} is missing; restore it from a backup")
    progress = read_progress(own / CHECKPOINT_FILE) if has_begun else Progress()
    read_tail(own / TRANSCRIPT_FILE, progress.transcript_entries)
    sums = [step for step in progress.steps if step.is_sum]
    if progress.steps:
        status.round, status.step = progress.steps[-1].round, progress.steps[-1].name
    status.sums_failed = sum(step.failure is not None for step in sums)
    status.sums_opened = len(sums) - status.sums_failed
    status.attempts_repeated = sum(step.attempts_repeated for step in sums)
    status.dropouts = [
        Absence(step.round, step.name, each.site, each.reason)
        for step in sums
        for each in step.dropouts
    ]
    status.withdrawn = {site: notice.time for site, notice in read_notices(own).items()}
    seconds = defaultdict[int, float](float)
    for step in progress.steps:
        seconds[step.round] += step.seconds
    if whole := [taken for round_, taken in seconds.items() if round_ < progress.round]:
        left = statistics.median(whole) * (plan.rounds - progress.round + 1)
        status.seconds_left = max(0.0, left - seconds[progress.round])
    if plan.private:
        site = max(plan.sites, key=lambda name: (plan.epsilon_of(name), -plan.sites[name].rows))
        asked = {(step.round, step.name) for step in sums}
        begun = [
            replace(each, rounds=tuple(r for r in each.rounds if (r, each.step) in asked))
            for each in plan_privacy(plan, site).releases
        ]
        own_noise = (replace(each, noise_multiplier=each.own_multiplier) for each in begun)
        uses = {each.name: use for each in own_noise for use in uses_of([each])}
        _add_epsilon(status, plan, site, uses)
    if (folder / METRICS_FILE).exists():
        metrics = RunMetrics.read(folder / METRICS_FILE)
        has_result = metrics.has_model or bool(metrics.results)
        _conclude(status, metrics.problems, bool(progress.early_end) and has_result)
    elif progress.ended:
        _end(status, "failed", progress.ended)
    elif len(plan.sites) - len(status.withdrawn) < plan.aggregation.threshold:
        status.trouble = (
            "too few sites are left for a sum; the coordinator must run once more, to end the run"
        )


def _add_site(status: Status, folder: Path, plan: Plan) -> None:
    state, has_model = read_site_progress(folder), (folder / MODEL_FILE).exists()
    entries = todays_entries(
        plan.agreed, read_tail(folder / LEDGER_FILE, max(state.ledger_entries, has_model))
    )
    in_sums = [e for e in entries if not e.is_a(Refusal) and e.round <= plan.rounds]
    if in_sums and not state.position.round:
        raise InputError(f"{folder} has lost the site's state; restore it from a backup")
    if in_sums:
        status.round, status.step = in_sums[-1].round, plan.steps[in_sums[-1].step].name
    status.sums_opened = len(state.links)
    status.attempts_repeated = sum({e.position.first: e.attempt for e in in_sums}.values())
    status.dropouts = list(_absences(plan, status.party, state, entries))
    began = {e.round: datetime.fromisoformat(e.time).timestamp() for e in reversed(in_sums)}
    if paces := [(began[a] - began[b]) / (a - b) for a, b in pairwise(began)]:
        status.seconds_left = max(0.0, statistics.median(paces)) * (
            plan.rounds - status.round + 0.5
        )
    if plan.private:
        last = next((e.noise for e in reversed(entries) if e.noise), [])
        uses = {
            e.release: (e.noise_multiplier, e.sampling_rate, e.count) for e in last if e.sensitivity
        }
        _add_epsilon(status, plan, status.party, uses)
    if any(entry.is_a(LedgerHead) for entry in entries):
        ending = read_ending(folder, plan)
        _conclude(status, ending.problems, bool(state.early_end) and ending.has_result)
    elif withdrawal := Withdrawal.find(folder):
        untold = "the coordinator has not been told; repeat `secure-fed withdraw`"
        status.withdrawn = {status.party: withdrawal.time}
        _end(status, "withdrawn", None if withdrawal.delivered else untold)
    elif state.ended:
        _end(status, "failed", "this site refused to open a total that was not the survivors' sum")


def _absences(
    plan: Plan, name: str, state: SiteProgress, entries: Sequence[Entry]
) -> Iterator[Absence]:
    """Yield each site that missed an opened sum. A site knows the causes only of its own."""
    codes = {entry.position.first: entry.refusal for entry in entries if entry.refusal}
    sites = sorted(plan.sites)
    for link in state.links:
        at = link.position
        for site in sorted(set(sites) - set(survivors_of(link, sites))):
            cause = codes.get(at, NO_ANSWER) if site == name else NOT_TOLD
            yield Absence(at.round, plan.steps[at.step].name, site, cause)


def _add_epsilon(status: Status, plan: Plan, site: str, own_uses: Mapping[str, Use]) -> None:
    """Add the privacy loss so far. `own_uses` is this site's share of each release's noise."""
    delta, shares = plan.privacy.delta, {each.name: each.shares for each in plan.mechanisms(site)}
    status.epsilon, status.delta = plan.epsilon_of(site), delta
    status.epsilon_spent = _composed(
        tuple((math.sqrt(shares[k]) * z, q, n) for k, (z, q, n) in own_uses.items()), delta
    )
    if plan.shares_noise:
        status.epsilon_if_all_collude = _composed(tuple(own_uses.values()), delta)


@lru_cache(maxsize=2)  # Prometheus asks for the same value at every scrape.
def _composed(uses: tuple[Use, ...], delta: float) -> float:
    return compose(uses, delta)


def dropout_counts(status: Status) -> Counter[tuple[str, str]]:
    """Count the missed sums by site and cause."""
    return Counter((each.site, each.cause) for each in status.dropouts)
