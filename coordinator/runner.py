"""Take a method's script through the rounds, from wherever the checkpoint stands."""

import time
from contextlib import closing
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from secure_fed.arrays import Named
from secure_fed.coordinator.checkpoint import load_checkpoint, save_checkpoint
from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.ending import Ending
from secure_fed.coordinator.integrity import check_folder, tie_to_data
from secure_fed.coordinator.last_sum import LastSum, SpoiltTotalError
from secure_fed.coordinator.metrics import METRICS_FILE, summarise
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.outcome import formula_scores, outcome_of
from secure_fed.coordinator.pending import PENDING_FILE
from secure_fed.coordinator.progress import Progress, RoundRecord, StepRecord
from secure_fed.coordinator.sums import SPOILT, StageRound
from secure_fed.coordinator.transcript import Transcript
from secure_fed.coordinator.withdrawals import Withdrawals
from secure_fed.errors import InputError, SecureFedError
from secure_fed.plan.early_end import early_end_in_words
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import Schedule
from secure_fed.plan.scores import Scores, leading
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code
from secure_fed.protocols.faults import Fault
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import COORDINATOR, EarlyEnd, Position
from secure_fed.protocols.wire import Payload, RunContext
from secure_fed.runtime.assembly import coordinator_half, stages_of
from secure_fed.runtime.coordinator_half import Round, Stage, has_network, is_on_target
from secure_fed.runtime.held_out import is_idle
from secure_fed.runtime.replay import FINAL_MODEL
from secure_fed.runtime.shared_state import SharedState
from secure_fed.runtime.target_steps import keep_target_step
from secure_fed.storage import (
    CHECKPOINT_FILE,
    MODEL_FILE,
    SIGNED_MODEL_FILE,
    write_bytes,
    write_json,
)
from secure_fed.transport.base import SitesGoneError, Transport
from secure_fed.transport.link import Link, Recorder

MAX_FAILED_ROUNDS = 3


class Coordinator:
    """Runs a study's rounds. Its own files go in a folder inside the run's `folder`."""

    def __init__(
        self,
        folder: Path,
        plan: Plan,
        context: RunContext,
        data: CoordinatorData,
        monitor: Monitor,
    ) -> None:
        self._folder, self._plan, self._context = folder, plan, context
        self._data, self._monitor = data, monitor
        self._schedule = Schedule(plan, context)
        self._method = coordinator_half(plan, data.target, monitor.trained)
        self._scoring: list[Stage] = []  # only a network is scored after each round
        if has_network(self._method):
            from secure_fed.coordinator.scoring import Scorer  # it imports torch

            self._scorer, self._scoring = Scorer(plan, self._method, data), [self.scoring]
        self._checkpoint = folder / COORDINATOR / CHECKPOINT_FILE
        self._last_sum = LastSum(self._checkpoint, plan, self._method)
        self._spoilt: dict[Position, list[Fault]] = {}
        self._progress = Progress(plan=dict(plan.agreed))
        if self._checkpoint.exists():
            self._progress, self._method.model, self._method.carry = self._saved()
        if self._progress.plan != plan.agreed:
            raise InputError(f"{self._checkpoint} is another study's; restore this run's own")
        self._history = History(context).plus(self._progress.links, self._progress.proof)
        own, key = self._checkpoint.parent, context.keys[COORDINATOR]
        check_folder(own, key, self._progress, self._history)
        tie_to_data(self._progress, plan, data)
        self.withdrawals = Withdrawals(own, context)
        self._record: StepRecord | None = None  # of the latest stage

    @property
    def at(self) -> tuple[int, str | None]:
        """The round, and the name of the stage or of the step that it sums."""
        record = self._record
        return (record.round, record.name) if record else (self._progress.round, None)

    @property
    def has_started(self) -> bool:
        return bool(self._progress.steps)

    def run(self, key: Ed25519PrivateKey, transport: Transport, *, durable: bool) -> list[str]:
        """Run to the end, and return the sites that are known to have the final model."""
        own = self._checkpoint.parent
        self._save()  # so that a transcript never lacks a checkpoint
        transcript = Transcript(own, self._plan, self._context, key, durable=durable)
        with closing(transcript.log):
            link = self._link(key, transport, transcript)
            while True:
                try:
                    self._run_rounds(link, transcript)
                    self.withdrawals.record(transcript)
                    self._finish_run(link, transcript)
                    return [s for s in self._context.sites if transcript.has_ledger_head(s)]
                except SpoiltTotalError as error:
                    self._roll_back(transcript, was_refused=error.was_refused)

    def _link(self, key: Ed25519PrivateKey, transport: Transport, recorder: Recorder) -> Link:
        return Link(self._context, key, transport, recorder)

    def _run_rounds(self, link: Link, transcript: Transcript) -> None:
        script, progress = [*stages_of(self._method), *self._scoring], self._progress
        while progress.round <= self._plan.rounds:
            self.withdrawals.record(transcript)
            if self._monitor.stop_requested:
                raise KeyboardInterrupt
            if is_idle(script[progress.stage], self._plan, progress.round):
                progress.stage += 1  # it would change nothing, so nothing is saved
                continue
            try:
                self._run_stage(script[progress.stage], link, transcript)
            except SitesGoneError as gone:
                round_, step = self.at
                assert step is not None
                _, self._method.model, self._method.carry = self._saved()
                self._end_early(
                    EarlyEnd(self._schedule.position(round_, step), gone.cause, gone.sites)
                )
                return
            progress.stage += 1
            if progress.stage == len(script):
                self._finish_round()
            else:
                self._save()

    def _run_stage(self, stage: Stage, link: Link, transcript: Transcript) -> None:
        progress, started = self._progress, time.perf_counter()
        if progress.stage == 0:
            progress.rounds.append(RoundRecord(progress.round))
        record = StepRecord(progress.round, getattr(stage, "__name__", "stage"))
        self._record = record
        self._monitor.stage_started(progress.round, record.name)
        method, state = self._method, None
        if self._plan.is_replayed and stage not in self._scoring:
            at = progress.round, progress.stage
            state = SharedState.of(method.model, method.carry, *at, progress.update_sizes)
        round_ = StageRound(
            self._plan,
            self._schedule,
            link,
            transcript,
            self._method,
            progress,
            record,
            self._history,
            self._checkpoint.with_name(PENDING_FILE),
            self._last_sum,
            state,
            self._spoilt,
        )
        try:
            stage(round_)
        except SitesGoneError as gone:
            if record.bytes_down or record.failure:  # its sum was begun
                record.failure = record.failure or f"the run cannot go on without {gone}"
                self._note_stage(record, started)
            raise
        if state and is_on_target(stage):
            keep_target_step(self._plan, method, state)
        self._history, progress.transcript_entries = round_.history, transcript.log.head.entries
        self._note_stage(record, started)

    def _note_stage(self, record: StepRecord, started: float) -> None:
        record.seconds = time.perf_counter() - started
        record.dropouts = [
            replace(each, reason=Code.WITHDRAWN.value) if each.site in self.withdrawals else each
            for each in record.dropouts
        ]
        self._progress.steps.append(record)
        self._monitor.stage_finished(record)

    def _roll_back(self, transcript: Transcript, *, was_refused: bool) -> None:
        """Undo the newest sum, which the sites have not accepted, and all that followed from it."""
        now, link, method = self._progress, self._history.links[-1], self._method
        survivors = self._history.survivors(link)
        progress, method.model, method.carry = self._last_sum.before(len(self._history.links))
        progress.exclusions, progress.rolled_back = now.exclusions, transcript.last_begun()
        progress.accepted_links = len(progress.links)
        self._progress = progress
        self._history = History(self._context).plus(progress.links, progress.proof)
        early = now.early_end
        if not early and self._plan.aggregation.threshold < len(self._plan.sites):
            faults = progress.exclusions.note_bad_total(link.position, survivors)
            progress.exclusions.note(link.position, faults)
            self._spoilt[link.position] = faults
            self._save()
            return
        if progress.stage == 0:
            progress.rounds.append(RoundRecord(progress.round))
        record = StepRecord(progress.round, self._schedule.step(link.position).name, is_sum=True)
        record.failure = SPOILT if was_refused else "no site was left to check its total"
        self._note_stage(record, time.perf_counter())
        cause = early if early and not was_refused else EarlyEnd(link.position, "spoilt", ())
        self._end_early(replace(cause, position=link.position))

    def _end_early(self, early: EarlyEnd) -> None:
        """End the run at the model that the last whole stage left."""
        progress = self._progress
        progress.early_end = early
        updates = [each for each in self._main_steps() if each.is_sum and not each.failure]
        if self._scoring and updates and updates[-1].round == early.position.round:
            self._keep(self._scorer.on_own_rows())  # it has changed since it was last scored
        progress.round, progress.stage = self._plan.rounds + 1, 0
        self._save()

    def _adapt(self) -> None:
        assert has_network(self._method)
        notes, target = self._progress.rounds[-1].notes, self._scorer.target
        before = self._scorer.on_own_rows()
        reason = "target.path is not set" if target is None else self._method.adapt_head(target)
        notes["adapted"] = reason is None
        if reason:
            notes["not_adapted_since"] = reason
        elif before:
            notes["accuracy_before_adaptation"] = before.accuracy
            notes["balanced_accuracy_before_adaptation"] = before.balanced_accuracy

    def scoring(self, round_: Round) -> None:
        """Score the model. Nothing here feeds back: the last round's model is the result."""
        self._keep(self._scorer.scores(round_))
        if not self._plan.private_target:  # sites could time any work on a private one
            self._progress.rounds[-1].notes |= self._scorer.without_labels()

    def _keep(self, scores: Scores | None) -> None:
        self._progress.scores = scores
        if scores:
            names = leading(self._plan.task.headline, scores.class_counts)
            self._progress.rounds[-1].note(scores, names)

    def _finish_round(self) -> None:
        progress = self._progress
        update = self._main_steps()[-1]
        has_failed = update.failure and update.round == progress.round
        failed = progress.failed_rounds + (not update.narrowed) if has_failed else 0
        progress.failed_rounds = failed % MAX_FAILED_ROUNDS  # a resumed run gets three more tries
        progress.round, progress.stage, self._method.carry = progress.round + 1, 0, {}
        if self._method.finished:
            progress.round = self._plan.rounds + 1
        self._save()
        self._monitor.round_finished(progress.rounds[-1])
        if failed == MAX_FAILED_ROUNDS:
            raise SecureFedError(
                f"{failed} rounds in a row failed, the last because {update.failure}; "
                "fix the cause, then repeat the command with --resume"
            )

    def _main_steps(self) -> list[StepRecord]:
        """Return the records of the sums that do the rounds' work, after one placeholder."""
        main, does_the_work = self._plan.main_step.name, self._plan.declaration.does_the_work
        steps = (s for s in self._progress.steps if does_the_work(s.name, main, is_sum=s.is_sum))
        return [StepRecord(0, main), *steps]

    def _saved(self) -> tuple[Progress, Named, Named]:
        return load_checkpoint(self._checkpoint, tensors=self._plan.uses_torch)

    def _save(self) -> None:
        self._progress.links, self._progress.proof = self._history.links, self._history.proof
        save_checkpoint(self._checkpoint, self._progress, self._method.model, self._method.carry)

    def _finish_run(self, link: Link, transcript: Transcript) -> None:
        plan, progress, end = self._plan, self._progress, self._schedule.end
        self._checkpoint.with_name(PENDING_FILE).unlink(missing_ok=True)
        updates = [step for step in self._main_steps() if step.is_sum]
        if updates and all(step.failure for step in updates) and not progress.early_end:
            first = self._schedule.position(updates[0].round, updates[0].name)
            progress.early_end = EarlyEnd(first, "failed", ())
            self._save()
        outcome = outcome_of(plan, self._method, progress)
        ending = Ending(self._context, end, plan.aggregation.threshold, link, transcript, progress)
        signed, own = Payload(outcome.model), b""

        def shown() -> Broadcast:
            return self._last_sum.shown_with(Broadcast({FINAL_MODEL: outcome.model}), self._history)

        try:
            ending.gather_signatures(shown, self._history, self._save)
        except SitesGoneError as gone:
            progress.early_end = EarlyEnd(end, gone.cause, gone.sites)
            self.withdrawals.record(transcript)
            ending.gather_signatures(shown, self._history, self._save)
        write_bytes(
            self._folder / (SIGNED_MODEL_FILE if plan.keeps_own_model else MODEL_FILE),
            outcome.model,
        )
        ending.deliver(signed)
        if plan.keeps_own_model:  # the sites have heard the last of it, and no checkpoint follows
            if plan.adapts and outcome.has_model:
                self._adapt()
                self._keep(self._scorer.on_own_rows() or progress.scores)
                outcome = outcome_of(plan, self._method, progress, is_adapted=True)
            write_bytes(self._folder / MODEL_FILE, outcome.model)
            own = Payload(outcome.model).digest()
            if self._scoring:
                progress.rounds[-1].notes |= self._scorer.without_labels()
        transcript.end(end, signed, own, is_early=bool(progress.early_end))
        if not ending.waiting:
            self._last_sum.erase()
        if outcome.has_model and self._plan.formula:
            self._keep(formula_scores(self._plan, self._method, self._data))
        metrics = summarise(self._plan, self._context, self._progress, self._data.source)
        metrics |= outcome.as_metrics()
        if early := progress.early_end:
            metrics["problems"].insert(
                0, early_end_in_words(plan, early, progress.model_signatures)
            )
        write_json(self._folder / METRICS_FILE, metrics)
