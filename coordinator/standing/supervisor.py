"""Supervise the standing coordinator's processes: one for each run, and one for each check.

A run begins only when all its sites are online and each has a free slot. Sites therefore never
fill their slots with different runs, each waiting for the others.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from secure_fed.consortium.calls import CONCLUDED, NOT_BEGUN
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
from secure_fed.consortium.proposals import ProposedStudy, open_proposal
from secure_fed.consortium.store import remove_spare_folders
from secure_fed.consortium.studies import LOG_FILE, Outline
from secure_fed.coordinator.standing.keys import ServeKeys
from secure_fed.coordinator.standing.register import Register, Submission
from secure_fed.errors import InputError
from secure_fed.storage import is_locked
from secure_fed.transport.rpc.frames import STANDING, Deadlines
from secure_fed.transport.rpc.hub import RunSocket

# Each is the name of a function in the fork server's module, which takes a `CoordinatorJob`.
JobKind = Literal["examine", "conduct"]

_CHECKS_AT_ONCE = 2
_MAX_DELIVERIES = 10
_SECONDS_BETWEEN_CHORES = 10

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class CoordinatorJob:
    """All that one of the coordinator's processes is given."""

    keys: ServeKeys
    consortium: Consortium
    id: str
    study: ProposedStudy
    socket: Path
    as_json: bool  # the form of its log


class RunEnding(Struct, frozen=True):
    """What a run lacks, if anything, and the sites that have yet to get its result."""

    problems: list[str]
    unserved: list[str]


class ServeSupervisor:
    """Starts, watches and stops the processes. Call `tick` several times a second."""

    def __init__(self, register: Register, server: ForkServer, *, as_json: bool) -> None:
        self._register, self._server, self._as_json = register, server, as_json
        self._jobs: dict[str, tuple[JobKind, Job]] = {}
        self._crashes: Counter[str] = Counter()
        self._chores_at = 0.0

    def socket_of(self, submission: Submission) -> RunSocket:
        """Return where a run's process listens. Any thread may call this."""
        return RunSocket(self._server.folder / submission.short, submission.deadlines or STANDING)

    def tick(self) -> None:
        """Collect the jobs that have ended, and start those that are due."""
        store = self._register.store
        with store.transaction():
            for id_, (kind, job) in list(self._jobs.items()):
                self._collect(id_, kind, job)
            if time.monotonic() > self._chores_at:
                self._chores_at = time.monotonic() + _SECONDS_BETWEEN_CHORES
                self._do_chores()
            self._begin_runs(store.open())
        for submission in store.open():
            if submission.id not in self._jobs and (due := self._due(submission)):
                self._start(submission, due)

    def _collect(self, id_: str, kind: JobKind, job: Job) -> None:
        submission, result = self._register.store.get(id_), None
        if submission is None or self._due(submission) != kind:
            job.stop()
        elif (result := job.poll()) is None:
            return
        del self._jobs[id_]
        crashes = self._crashes.pop(id_, 0) + 1
        if submission is None:
            return
        self.socket_of(submission).path.unlink(missing_ok=True)
        submission.seconds_run += job.seconds * (kind == "conduct")
        if result and result.ending == "crashed" and crashes <= MAX_CRASHES:
            self._crashes[id_], extra = crashes, {"event": "restart", "proposal": id_}
            log.warning(
                "%s: %s. It will be started again", submission.short, result.text, extra=extra
            )
        elif result:
            self._conclude(submission, kind, result)
        self._register.store.put(submission)

    def _conclude(self, submission: Submission, kind: JobKind, result: JobResult) -> None:
        register = self._register
        if submission.state in CONCLUDED:  # it was only delivering the result again
            submission.deliveries += 1
            owed = submission.owed if submission.deliveries < _MAX_DELIVERIES else []
            if result.ending == "done":
                unserved = msgspec.json.decode(result.value, type=RunEnding).unserved
                owed = [site for site in owed if site in unserved]
            submission.owed = owed
        elif result.ending != "done":
            register.move(submission, "refused" if kind == "examine" else "failed", result.text)
        elif kind == "examine":
            found = msgspec.json.decode(result.value, type=tuple[Outline, Deadlines])
            submission.outline, submission.deadlines = found
            register.move(submission, "waiting")
        else:
            ending = msgspec.json.decode(result.value, type=RunEnding)
            submission.owed, problems = ending.unserved, " ".join(ending.problems)
            register.move(submission, "incomplete" if problems else "finished", problems)

    def _do_chores(self) -> None:
        register = self._register
        for submission in register.store.open():
            if time.time() >= submission.expires:
                submission.owed = []
                if submission.state in NOT_BEGUN:
                    register.move(submission, "expired")
                register.store.put(submission)
        remove_spare_folders(register.keys.state / "studies", register.store)

    def _begin_runs(self, submissions: list[Submission]) -> None:
        register = self._register
        running = [each for each in submissions if each.state == "running"]
        for each in (each for each in submissions if each.state == "queued"):
            busy = Counter(site for other in running for site in other.sites)
            away = [site for site in each.sites if not register.is_online(site)]
            if away:
                each.note = f"it waits for {', '.join(away)} to come online"
            elif (
                len(running) >= register.keys.limits.runs_at_once
                or any(busy[site] >= register.presence[site].runs_at_once for site in each.sites)
                or any(other.digest == each.digest for other in running)
            ):
                each.note = "it waits for another run to end"
            else:
                each.began = time.time()
                each.approvals = [sealed for _, sealed in each.decisions.values()]
                register.move(each, "running")
                running.append(each)
            register.store.put(each)

    def _due(self, submission: Submission) -> JobKind | None:
        if submission.state == "checking":
            return "examine"
        return "conduct" if submission.state == "running" or submission.owed else None

    def _is_asked_for(self, submission: Submission) -> bool:
        """Return whether a site that lacks the result is back, and still wants it."""
        register = self._register
        online = filter(register.is_online, submission.owed)
        return any(submission.id in register.presence[site].open for site in online)

    def _start(self, submission: Submission, kind: JobKind) -> None:
        register, folder = self._register, self._register.run_folder(submission)
        checks = sum(running == "examine" for running, _ in self._jobs.values())
        if (
            (kind == "examine" and checks >= _CHECKS_AT_ONCE)
            or (submission.owed and not self._is_asked_for(submission))
            or (folder.exists() and is_locked(folder))  # by a process that is still dying
        ):
            return
        keys, consortium = register.keys, register.consortium
        try:
            study = open_proposal(register.store.sealed(submission.id), consortium).study
        except InputError as error:
            with register.changing(submission.id) as submission:
                if self._due(submission) == kind:
                    self._conclude(submission, kind, JobResult("error", one_line(error)))
            return
        assert study is not None
        socket = self.socket_of(submission).path
        job = CoordinatorJob(keys, consortium, submission.id, study, socket, self._as_json)
        left = 3600 * keys.limits.hours - submission.seconds_run
        limits = JobLimits(CHECK_SECONDS if kind == "examine" else left, keys.limits.memory_gb)
        self._jobs[job.id] = kind, self._server.start(kind, job, folder.with_name(LOG_FILE), limits)
