"""One party's log, verified as far as it can be by itself."""

import hashlib
import json
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from clients.gate import contents
from protocols.backends import for_groups
from protocols.chain import BrokenChainError, Entry, Header, links_of, read_chain
from protocols.errors import ViolationError
from protocols.messages import ChainHead, Message, Position
from protocols.wire import RunContext, decode
from secure_fed.errors import InputError
from secure_fed.schedule import Schedule, broadcast_fields
from secure_fed.study import roster
from secure_fed.study.checks import validate
from secure_fed.study.settings import Settings


@dataclass(frozen=True)
class Log:
    path: Path
    header: Header
    entries: list[Entry]
    context: RunContext
    settings: Settings

    @classmethod
    def read(cls, path: Path) -> "Log":
        """The keys come from the log's header. The study's pins, and other logs, check those."""
        try:
            with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as db:
                ((owner, listed),) = db.execute("SELECT owner, public_keys FROM header").fetchall()
            keys = {
                name: Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
                for name, key in json.loads(listed).items()
            }
            header, entries, _ = read_chain(path, keys[owner])
            if hashlib.sha256(header.study.encode()).hexdigest() != header.study_digest:
                raise BrokenChainError(f"{path}: the header's study does not match its digest")
            settings = validate(json.loads(header.study))
            if all(roster.pins(settings).values()):
                pinned = {n: card.signing_key for n, card in roster.pinned_cards(settings).items()}
                simulated = header.run.startswith("simulated-")
                if pinned != keys and not simulated:
                    raise BrokenChainError(f"{path}: the header's keys are not those in its study")
        except (
            sqlite3.Error,
            InputError,
            ValueError,
            TypeError,
            KeyError,
            AttributeError,
        ) as error:
            raise BrokenChainError(f"{path} is damaged or is not a log: {error}") from None
        context = RunContext(bytes.fromhex(header.study_digest), header.run, keys)
        return cls(path, header, entries, context, settings)

    def broken(self, number: int, what: str) -> BrokenChainError:
        return BrokenChainError(f"{self.path}: entry {number} {what}")

    def evidence(self, number: int, signer: str) -> Message:
        """The other side's signed message that an entry keeps."""
        try:
            message = self.context.verify(
                decode(bytes.fromhex(self.entries[number - 1].evidence))[0]
            )
        except (ViolationError, ValueError):
            message = None
        if message is None or message.sender != signer:
            raise self.broken(number, f"keeps a head that {signer} did not sign for this run")
        return message

    def check_head(self, head: ChainHead, witness: str) -> None:
        if head.entries > len(self.entries):
            raise self.broken(
                len(self.entries) + 1, f"is cut off: {witness} holds a later signed head"
            )
        if links_of(self.header, self.entries[: head.entries])[-1] != head.digest:
            raise self.broken(head.entries, f"is not the head that {witness} was given")


def check_ledger(log: Log) -> None:
    """Every entry is something that the study lets a site send."""
    schedule, aggregation = Schedule(log.settings, log.context), log.settings.aggregation
    backends = (aggregation.backend, for_groups(aggregation.backend))
    known = {(k.__name__, said[0]) for b in backends for k, said in contents(b).items()}
    answered: Counter[tuple[int, int, str]] = Counter()
    for number, entry in enumerate(log.entries, 1):
        fields = json.loads(entry.fields)
        if entry.kind != "Receipt" and any(
            (entry.kind, f["name"].split(":")[0]) not in known for f in fields
        ):
            raise log.broken(number, "holds a field that the plan does not have")
        if entry.kind in ("Refusal", "ModelSignature", "Farewell"):
            continue
        try:
            step = schedule.step(Position(entry.round, entry.step))
        except ViolationError:
            raise log.broken(number, "is for a sum that the plan does not have") from None
        answered[entry.round, entry.step, entry.kind] += 1
        if answered[entry.round, entry.step, entry.kind] > 1:
            raise log.broken(number, "answers a sum a second time")
        if entry.kind != "Keys" and len(json.loads(entry.cohort)) < aggregation.threshold:
            raise log.broken(number, "has a cohort below the threshold")
        planned = [
            ([{"name": s.name, "shape": list(s.shape)} for s in segments], backend)
            for segments, backend in zip((step.segments, step.by_group), backends, strict=True)
        ]
        if entry.kind == "Receipt" and (not fields or (fields, entry.protection) not in planned):
            raise log.broken(
                number, "uploads fields, or with a protection, that the plan does not have"
            )


def check_transcript(log: Log) -> None:
    planned = {*broadcast_fields(log.settings), "contributors", "present"}  # format 1 sent those
    for number, entry in enumerate(log.entries, 1):
        if entry.kind == "Start" and any(
            f["name"] not in planned for f in json.loads(entry.fields)
        ):
            raise log.broken(number, "broadcasts a field that the plan does not have")


def recompute_epsilon(log: Log) -> float | None:
    """From the ledger's own record of noise, not from the study's promise."""
    settings = log.settings
    if not settings.private:
        return None
    from secure_fed.privacy.accounting import compose
    from secure_fed.privacy.releases import releases_of

    planned = {release.name: release for release in releases_of(settings, log.header.owner)}
    names = [step.name for step in Schedule(settings, log.context).steps]
    uploads: Counter[str] = Counter()
    uses: list[tuple[float, float, int]] = []
    last = 0
    for number, entry in enumerate(log.entries, 1):
        if entry.kind != "Receipt":
            continue
        uploads[names[entry.step]] += 1
        account = [] if entry.dp_mechanism == "none" else json.loads(entry.dp_mechanism)
        if {record["release"] for record in account} != planned.keys():
            raise log.broken(number, "does not account for every release")
        uses, last = [], number
        for record in account:
            release = planned[record["release"]]
            if release.sensitivity:
                paid = record["count"] >= release.per_round * uploads[release.step]
                if not paid or record["noise_multiplier"] <= 0:
                    raise log.broken(number, f"sends more of {release.name} than it accounts for")
                uses.append((record["noise_multiplier"], record["sampling_rate"], record["count"]))
    epsilon = compose(uses, settings.privacy.delta)
    if epsilon > settings.epsilon_of(log.header.owner) * (1 + 1e-6):
        raise log.broken(last, f"brings ε to {epsilon:.3g}, above the study's")
    return epsilon
