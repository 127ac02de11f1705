"""The sites that have left a run for good, each with its signed notice."""

from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from secure_fed.coordinator.transcript import Transcript
from secure_fed.errors import InputError
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import COORDINATOR, Refusal
from secure_fed.protocols.wire import Packet, Payload, RunContext, decode
from secure_fed.storage import read_json, write_json

FORMAT = 1
WITHDRAWALS_FILE = "withdrawals.json"


class Notice(Struct, frozen=True):
    """A site's signed notice of withdrawal, and the time at which it came."""

    time: str
    envelope: bytes


def read_notices(folder: Path) -> dict[str, Notice]:
    """Return the notice of each site that has withdrawn."""
    if not (path := folder / WITHDRAWALS_FILE).exists():
        return {}
    try:
        return msgspec.convert(read_json(path, FORMAT).get("sites"), dict[str, Notice])
    except msgspec.ValidationError:
        raise InputError(f"{path} is damaged; restore it from a backup") from None


class Withdrawals:
    """Stores a notice as soon as it comes, and adds it to the transcript after the step."""

    def __init__(self, folder: Path, context: RunContext) -> None:
        self._folder, self._context = folder, context
        self._notices, self._recorded = read_notices(folder), set[str]()

    def __contains__(self, site: object) -> bool:
        return site in self._notices

    def accept(self, site: str, envelope: bytes) -> bool:
        """Store the notice if it is that site's, for this run. The transport's thread calls it."""
        try:
            packet = Packet(Payload(), envelope)
            body = self._context.open(packet, sender=site, recipient=COORDINATOR).message.body
        except ViolationError:
            return False
        if body != Refusal(Code.WITHDRAWN):
            return False
        if site not in self._notices:
            now = datetime.now(UTC).isoformat(timespec="seconds")
            notices = self._notices | {site: Notice(now, envelope)}
            document = {"format": FORMAT, "sites": msgspec.to_builtins(notices)}
            write_json(self._folder / WITHDRAWALS_FILE, document)
            self._notices = notices
        return True

    def record(self, transcript: Transcript) -> None:
        """Add to the transcript the notices that it lacks."""
        for site in sorted(self._notices.keys() - self._recorded):
            packet = Packet(Payload(), self._notices[site].envelope)
            last, message = transcript.log.last(Refusal, site), decode(packet.envelope)[1]
            if last is None or last.sha256 != packet.digest().hex():
                transcript.received(message.position, site, message.body, packet)
            self._recorded.add(site)
