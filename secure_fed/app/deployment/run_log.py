"""What a deployed coordinator tells its operator, as log lines."""

import logging
import time

from secure_fed.app.meter import duration
from secure_fed.app.progress import WHY_LEFT_OUT
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.progress import RoundRecord, StepRecord
from secure_fed.plan.scores import in_words
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import Phase

log = logging.getLogger("secure_fed")


class RunLog(Monitor):
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._first: tuple[int, float] | None = None  # the first round here, and when it began
        self._at: dict[str, object] = {}
        self._heading = "before round 1"

    def stage_started(self, round_: int, name: str) -> None:
        self._first = self._first or (round_, time.monotonic())
        self._at = {"round": round_, "step": name}
        self._heading = f"round {round_}/{self._rounds}, {name}"
        log.info("%s", self._heading, extra={"event": "step", **self._at})

    def waiting(self, sites: list[str], phase: Phase | None, seconds: float) -> None:
        log.info(
            "%s: waiting %s for %s%s",
            *(
                self._heading,
                duration(seconds),
                ", ".join(sites),
                f" ({phase} phase)" if phase else "",
            ),
            extra={"event": "waiting", "sites": sites, "phase": phase, **self._at},
        )

    def stage_finished(self, record: StepRecord) -> None:
        for fault in record.faults:
            extra = {"event": "fault", "site": fault.site, "evidence": fault.evidence, **self._at}
            log.warning("%s: %s", self._heading, fault.what, extra=extra)
        for dropout in record.dropouts:
            if dropout.reason == Code.WITHDRAWN:  # it was logged once, when it came
                continue
            event, what = (
                "dropout",
                f"dropped out at the {dropout.phase} phase ({dropout.reason})",
            )
            if why := WHY_LEFT_OUT.get(dropout.reason):
                event, what = "left out", f"was left out {why}"
            extra = {"event": event, "site": dropout.site, "phase": dropout.phase, **self._at}
            log.warning("%s: %s %s", self._heading, dropout.site, what, extra=extra)
        if record.failure:
            extra = {"event": "sum failed", **self._at}
            log.warning("%s: the sum failed: %s", self._heading, record.failure, extra=extra)

    def round_finished(self, record: RoundRecord) -> None:
        assert self._first is not None
        if sign := record.notes.get("target_step_undone"):
            extra = {"event": "target step undone", "round": record.round}
            text = "round %d/%d: the target step was undone, since %s"
            log.warning(text, record.round, self._rounds, sign, extra=extra)
        pace = (time.monotonic() - self._first[1]) / (record.round - self._first[0] + 1)
        scores = "".join(f", {words}" for words in in_words(record.scores))
        log.info(
            "round %d/%d is done%s; about %s left",
            *(record.round, self._rounds, scores, duration(pace * (self._rounds - record.round))),
            extra={"event": "round", "round": record.round} | record.scores,
        )
        self._heading, self._at = f"after round {record.round}", {}
