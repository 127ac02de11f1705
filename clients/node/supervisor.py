"""Supervise a node's processes: one for each run, and short ones for each check.

The store says what should be running, and each tick makes it so. A node that was killed therefore
needs no other recovery than to be started again.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from secure_fed.clients.node.inbox import NODE, Inbox
from secure_fed.clients.node.items import DataCheck, Item, ItemState
from secure_fed.clients.node.keys import NodeKeys
from secure_fed.clients.node.link import NodeLink
from secure_fed.clients.node.rules import Rules
from secure_fed.clients.withdrawal import WITHDRAWAL_FILE
from secure_fed.consortium.members import Consortium
from secure_fed.consortium.processes import (
    CHECK_SECONDS,
    MAX_CRASHES,
    ForkServer,
    Job,
    JobLimits,
    JobResult,
    one_line,
)
from secure_fed.consortium.proposals import ProposedStudy, RefusalCode, open_proposal
from secure_fed.consortium.store import remove_spare_folders
from secure_fed.consortium.studies import LOG_FILE, Outline
from secure_fed.errors import InputError, SecureFedError
from secure_fed.storage import MODEL_FILE, is_locked
from secure_fed.study.binding import RUN_FILE

# Each is the name of a function in the fork server's module, which takes a `SiteJob`.
JobKind = Literal["review", "check_data", "take_part", "leave"]

_SECONDS_BETWEEN_CHORES = 3
_SECONDS_BEFORE_A_RESTART = 1
_SECONDS_TO_LEAVE = 120

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class SiteJob:
    """All that one of a node's processes is given."""

    keys: NodeKeys
    consortium: Consortium
    site: str
    id: str
    study: ProposedStudy
    as_json: bool  # the form of its log


class NodeSupervisor:
    """Starts, watches and stops a node's processes. Call `tick` several times a second."""

    def __init__(
        self, inbox: Inbox, rules: Rules, link: NodeLink, server: ForkServer, *, as_json: bool
    ) -> None:
        self._inbox, self._rules, self._link, self._server = inbox, rules, link, server
        self._as_json = as_json
        self._jobs: dict[str, tuple[JobKind, Job]] = {}
        self._crashes: Counter[str] = Counter()
        self._not_before: dict[str, float] = {}
        self._stamps: dict[str, str] = {}  # of the data that a check in progress began with
        self._chores_at = 0.0
        # The data checks have their own lane. How long one takes must not delay any answer.
        self._lanes: dict[JobKind, int] = {"review": 2, "check_data": 1, "leave": 2}
        self._lanes["take_part"] = inbox.keys.limits.runs_at_once

    def tick(self) -> None:
        """Collect the jobs that have ended, and start those that are due."""
        if not self._link.thread.is_alive():
            raise SecureFedError("the link to the coordinator has crashed; start the node again")
        with self._inbox.store.transaction():
            for id_, (kind, job) in list(self._jobs.items()):
                self._collect(id_, kind, job)
            if time.monotonic() > self._chores_at:
                self._chores_at = time.monotonic() + _SECONDS_BETWEEN_CHORES
                self._do_chores()
        self._link.refresh()
        for item in self._inbox.store.open():
            if item.id not in self._jobs and (due := self._due(item)):
                self._start(item, due)

    def _collect(self, id_: str, kind: JobKind, job: Job) -> None:
        item, result = self._inbox.store.get(id_), None
        if item is None or self._due(item) != kind:
            job.stop()
        elif (result := job.poll()) is None:
            return
        del self._jobs[id_]
        stamp = self._stamps.pop(id_, "")
        if item and result:
            item.seconds_run += job.seconds * (kind == "take_part")
            if not self._restarts(item, result):
                self._conclude(item, kind, result, stamp)
            self._inbox.store.put(item)

    def _restarts(self, item: Item, result: JobResult) -> bool:
        self._crashes[item.id] += 1
        if result.ending not in ("crashed", "cut off") or self._crashes[item.id] > MAX_CRASHES:
            del self._crashes[item.id]
            return False
        pause = _SECONDS_BEFORE_A_RESTART * self._crashes[item.id]
        self._not_before[item.id] = time.monotonic() + pause
        extra = {"event": "restart", "proposal": item.id}
        log.warning("%s: %s. It will be started again", item.short, result.text, extra=extra)
        return True

    def _conclude(self, item: Item, kind: JobKind, result: JobResult, stamp: str) -> None:
        inbox, is_done = self._inbox, result.ending == "done"
        if kind == "review" and is_done:
            item.state, item.outline = "waiting", msgspec.json.decode(result.value, type=Outline)
            self._rules.apply(item)
            if item.state == "waiting":
                extra = {"event": "waiting", "proposal": item.id}
                log.info("%s: waiting for a person's decision", item.short, extra=extra)
        elif kind == "review":
            inbox.refuse(item, result.code or RefusalCode.NOT_READY, result.text)
        elif kind == "check_data":
            lines = [(result.text, True)]
            if is_done:
                lines = msgspec.json.decode(result.value, type=list[tuple[str, bool]])
            item.check = DataCheck(is_done, lines, stamp)
        elif kind == "leave":
            self._say_withdrawn(item)
        else:
            self._conclude_run(item, result)

    def _conclude_run(self, item: Item, result: JobResult) -> None:
        inbox, folder = self._inbox, self._inbox.run_folder(item)
        if (folder / WITHDRAWAL_FILE).exists():
            inbox.leave(item, "the withdraw command", "")
        elif result.ending == "done":
            problems = msgspec.json.decode(result.value, type=list[str])
            inbox.end(item, "incomplete" if problems else "finished", " ".join(problems))
        elif (folder / MODEL_FILE).exists():
            inbox.end(item, "incomplete", f"the site has the result, but no report: {result.text}")
        else:
            self._give_up(item, result.text)

    def _give_up(self, item: Item, why: str) -> None:
        """Withdraw from a run that cannot go on here, so that the others do not wait for it."""
        item.has_failed = True
        self._inbox.leave(item, NODE, why)
        log.error("%s: %s", item.short, why, extra={"event": "failed", "proposal": item.id})
        if item.by_rule:
            self._take_back_rules_approvals(item)

    def _take_back_rules_approvals(self, failed: Item) -> None:
        """Pause the rules in full. Else many studies, approved at once, could each probe a file."""
        inbox, why = self._inbox, f"the run of {failed.short} failed, which paused the rules"
        for other in inbox.store.open():
            if other.by_rule and other.dataset == failed.dataset and other.id != failed.id:
                has_joined = other.id in self._jobs or (inbox.run_folder(other) / RUN_FILE).exists()
                if other.state in ("approved", "running") and not has_joined:
                    inbox.decide(other, "declined", "withdrawn", NODE, why)
                    inbox.store.put(other)

    def _say_withdrawn(self, item: Item) -> None:
        state: ItemState = "failed" if item.has_failed else "withdrawn"
        self._inbox.decide(item, state, "withdrawn", item.decided_by, item.note)

    def _do_chores(self) -> None:
        inbox, items = self._inbox, self._inbox.store.open()
        for item in items:
            if item.state in ("checking", "waiting", "approved") and time.time() >= item.expires:
                inbox.end(item, "closed", "it expired")
            elif item.state == "waiting" and item.outline:
                self._rules.apply(item)  # a cap may have been raised, or a promise released
                if item.check and item.check.stamp != self._stamp(item):
                    item.check = None
            inbox.store.put(item)
        for gone in (self._crashes.keys() | self._not_before.keys()) - {each.id for each in items}:
            del self._crashes[gone]
            self._not_before.pop(gone, None)
        remove_spare_folders(inbox.keys.state / "studies", inbox.store)

    def _stamp(self, item: Item) -> str:
        dataset = self._inbox.keys.datasets.get(item.dataset)
        path = dataset.path if dataset else Path()
        facts = (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None
        return f"{dataset!r} {facts}"

    def _due(self, item: Item) -> JobKind | None:
        if item.state == "waiting":
            return "check_data" if item.outline and item.check is None else None
        kinds: dict[str, JobKind]
        kinds = {"checking": "review", "running": "take_part", "withdrawing": "leave"}
        return kinds.get(item.state)

    def _start(self, item: Item, kind: JobKind) -> None:
        inbox, folder = self._inbox, self._inbox.run_folder(item)
        if kind == "leave" and not (
            item.at_coordinator == "running" and (folder / RUN_FILE).exists()
        ):
            with inbox.changing(item.id) as item:  # there is no run to give notice to
                self._say_withdrawn(item)
            return
        if (
            sum(running == kind for running, _ in self._jobs.values()) >= self._lanes[kind]
            or time.monotonic() < self._not_before.get(item.id, 0)
            or (kind in ("take_part", "leave") and not self._link.is_up)
            or (folder.exists() and is_locked(folder))  # by a process that is still dying
        ):
            return
        try:
            job = self._job(item, kind)
        except InputError as error:
            with inbox.changing(item.id) as item:
                if self._due(item) == kind:
                    failure = JobResult("error", one_line(error), RefusalCode.CHANGED)
                    self._conclude(item, kind, failure, self._stamp(item))
            return
        own = inbox.keys.limits
        whole = 3600 * own.hours - (item.seconds_run if kind == "take_part" else 0)
        seconds = {"review": CHECK_SECONDS, "leave": _SECONDS_TO_LEAVE}.get(kind, whole)
        log_file, limits = folder.with_name(LOG_FILE), JobLimits(seconds, own.memory_gb)
        self._stamps[item.id] = self._stamp(item)
        self._jobs[item.id] = kind, (started := self._server.start(kind, job, log_file, limits))
        if kind == "take_part":
            extra = {"event": "running", "proposal": item.id, "pid": started.pid}
            log.info("%s: running, with its log in %s", item.short, log_file, extra=extra)

    def _job(self, item: Item, kind: JobKind) -> SiteJob:
        inbox = self._inbox
        if kind == "take_part":
            study = inbox.approved_body(item).study
        else:
            study = open_proposal(inbox.store.sealed(item.id), inbox.consortium).study
        if study is None or study.datasets[inbox.name] not in inbox.keys.datasets:
            raise InputError(f"node.toml no longer lists the data set {item.dataset}")
        return SiteJob(inbox.keys, inbox.consortium, inbox.name, item.id, study, self._as_json)
