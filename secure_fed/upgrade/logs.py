"""Read ledgers and transcripts whose plan has format 1.

A log's format is in its digest, which every party signed, so its owner cannot choose it. Format 1
does not say whether the run spoke wire version 1 or 2, and only version 2 had the sites sign the
final model. So such a log gets the checks that fit it, and never the verdict "Verified".
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from secure_fed.ledger.entries import Entry
from secure_fed.plan import stored
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import (
    LedgerHead,
    Message,
    ModelSignature,
    Proposal,
    Receipt,
    Signed,
    Start,
)
from secure_fed.protocols.wire import RunContext, signed_in
from secure_fed.upgrade.plans import todays_keys
from secure_fed.upgrade.run_state import is_earlier
from secure_fed.upgrade.studies import is_earlier_file, upgrade_study

_KINDS = {"Farewell": LedgerHead.kind()}
_ONLY_IN_WIRE_1 = ("contributors", "present")  # The signed history has replaced these.
_CONTENTS = {
    "public keys for one sum": "keys",
    "secret shares, one box for each peer": "shares",
    "the CKKS key, if this site deals it, sealed for its peers": "shared-key",
    "signature on the survivor list": "survivors",
    "one kind of share for each peer": "revealed-shares",
    "the survivors' total, rounded and checked against their tags": "total",
    "fixed code": "code",
    "head of this ledger": "ledger-head",
}


@dataclass(frozen=True)
class LogReading:
    """A log's entries under their current names, and what its format lets it prove."""

    entries: list[Entry]
    context: RunContext
    needs_quorum: bool = True  # Whether a final model must have the sites' signatures.
    unproven: tuple[str, ...] = ()  # What a current log proves, and this one cannot.


class _EarlierContext(RunContext):
    def read(self, signed: Signed) -> Message:
        """Parse a message that ends a run or a site's part in it, as logs keep no other."""
        try:
            message = msgspec.msgpack.decode(signed.content)
            body = message["body"]
            body["type"] = _KINDS.get(body["type"], body["type"])
            if body["type"] == "Finish":
                body.setdefault("signatures", [])
            return msgspec.convert(message, Message, builtin_types=[bytes])
        except (msgspec.MsgspecError, ValueError, LookupError, TypeError, RecursionError):
            raise ViolationError(Code.MALFORMED, "the message cannot be parsed") from None


def read_log(
    agreed: Mapping[str, Any], entries: Sequence[Entry], context: RunContext
) -> LogReading:
    """Translate a log of any format, whose entries have been verified as they were stored."""
    if not is_earlier(agreed):
        return LogReading(list(entries), context)
    has_steps = stored.KEY in agreed  # Only releases of wire version 2 stored the steps.
    needs_quorum = has_steps or any(map(_is_of_wire_2, entries))
    unproven = ["An earlier release wrote this log, and its digest does not fix the wire version."]
    if not has_steps:
        unproven.append("Nor does it cover the steps, which are taken to be that release's.")
    if not needs_quorum:
        unproven.append(
            "Nothing shows that the sites signed a final model, so the coordinator could have "
            "replaced it, or have given each site another."
        )
    earlier = _EarlierContext(context.study, context.run, context.keys)
    return LogReading(todays_entries(agreed, entries), earlier, needs_quorum, tuple(unproven))


def todays_entries(agreed: Mapping[str, Any], entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries of a log with this plan, under their current names."""
    return list(map(_renamed, entries) if is_earlier(agreed) else entries)


def _renamed(entry: Entry) -> Entry:
    fields = json.loads(entry.fields)
    if entry.is_a(Start):
        fields = [field for field in fields if field["name"] not in _ONLY_IN_WIRE_1]
    elif not entry.is_a(Receipt):
        for field in fields:
            name, colon, code = field["name"].partition(":")
            field["name"] = _CONTENTS.get(name, name) + colon + code
    return replace(entry, kind=_KINDS.get(entry.kind, entry.kind), fields=json.dumps(fields))


def _is_of_wire_2(entry: Entry) -> bool:
    if entry.kind in _KINDS:
        try:
            return signed_in(bytes.fromhex(entry.evidence)).version > 1
        except ViolationError:
            return True
    is_linked = entry.is_a(Start) and bool(entry.evidence)
    return is_linked or entry.is_a(Proposal, ModelSignature)


def earlier_differences(
    agreed: Mapping[str, Any],
    stated: dict[str, Any],
    used: Mapping[str, Any],
    shared: Mapping[str, Any],
) -> list[str] | None:
    """Return the keys in which an earlier log differs from a reviewer's study.

    Returns None for a log of the current format. `stated` holds the keys of the reviewer's file,
    `shared` adds their defaults, and `used` is the part of that which the digest now covers.
    Defaults have changed, so a key that has one is compared only if the file states it. A study
    file of the current format never matches an earlier log.
    """
    if not is_earlier(agreed):
        return None
    if not is_earlier_file(stated):
        return ["format"]
    upgrade_study(logged := json.loads(json.dumps(agreed)))
    upgrade_study(stated := json.loads(json.dumps(stated, default=str)))
    theirs, ours = dict(_flat(todays_keys(agreed))), dict(_flat(used))
    ours = {key: ours[key] for key, _ in _flat(stated) if key in ours}
    theirs.setdefault(min_cell := ("privacy", "min_cell"), ours.get(min_cell))
    differing = [key for key in ours if (ours[key] or None) != (theirs.get(key) or None)]
    known = dict(_flat(shared))
    differing += [key for key, _ in _flat(logged) if key[0] in used and key not in known]
    return sorted(".".join(key) for key in differing)


def _flat(keys: Mapping[str, Any], *parents: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in keys.items():
        if isinstance(value, Mapping):
            yield from _flat(value, *parents, name)
        else:
            yield (*parents, name), value
