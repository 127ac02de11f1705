"""What the coordinator receives in whole runs."""

import hashlib
import json

import numpy as np
import pytest

from secure_fed.data.read import read
from secure_fed.protocols.fixed_point import TAG_WORDS, Contribution, Layout
from secure_fed.protocols.messages import Reveal
from secure_fed.protocols.wire import decode
from tests import examples
from tests.simulation.recording import Recording, entries_of
from tests.slow import slow_except

CASES = [
    *({"method": method} for method in examples.METHODS),
    {"method": "copa", "target.share": True},
]
# With a dropout, and held-out counts, so that every kind of message and sum occurs.
EVERYTHING = {
    "evaluation.holdout": 0.3,
    "copa.confidence": 0.5,
    "aggregation.threshold": 3,
    "simulation.dropouts": [{"site": "b", "round": 2, "step": "update"}],
}


def exposed(study, recording):
    """The sites' contributions of which some piece lies in the bytes that the coordinator got."""
    steps = {step.name: step for step in study.compiled.plan.steps}
    received = {site: b"" for site, _ in recording.received}
    for site, packet in recording.received:
        # A CKKS opener's answer is the total, in which a count that only one site has shows.
        opened = (
            study["aggregation.backend"] == "ckks" and decode(packet.envelope)[1].body == Reveal()
        )
        received[site] += packet.envelope if opened else bytes(packet)
    found = set()
    for (site, round_, name), values in recording.values.items():
        step, arrays = steps[name], {key: value.numpy() for key, value in values.items()}
        segments = [each for each in step.by_group or step.segments if each.least is None]
        if not segments:  # a test's counts are never sent as they are
            continue
        arrays = {segment.name: arrays[segment.name] for segment in segments}
        words = Contribution(Layout(segments, 4), arrays).words()[:-TAG_WORDS]
        flat = np.concatenate([arrays[segment.name].ravel() for segment in segments])
        starts = np.flatnonzero(words)
        for start in starts[:: max(1, len(starts) // 10)]:
            if len(words) < 4:  # too short to seek anywhere but at the start of an upload
                uploads = [bytes(p.payload.data) for s, p in recording.received if s == site]
                seen = any(upload.startswith(words.tobytes()) for upload in uploads)
            else:
                window = slice(min(start, len(words) - 4), start + 4)
                forms = (words[window], flat[window].astype("<f4"), flat[window].astype("<f8"))
                seen = any(form.tobytes() in received[site] for form in forms)
            if seen:
                found.add((site, round_, name))
    return found


@pytest.mark.parametrize("keys", slow_except(CASES, *CASES[-2:]), ids=str)
def test_no_sites_value_reaches_the_coordinator_unless_the_sum_is_plain(
    table_study, tmp_path, keys
):
    study = table_study.replace(keys | EVERYTHING)
    masked, plain = Recording(), Recording()
    examples.run(study, tmp_path / "masked", tap=masked)
    examples.run(study, tmp_path / "plain", {"aggregation.backend": "plain"}, tap=plain)
    examples.run(
        study, tmp_path / "ckks", {"aggregation.backend": "ckks"}, tap=(ckks := Recording())
    )
    assert (
        exposed(study, masked)
        == exposed(study.replace({"aggregation.backend": "ckks"}), ckks)
        == set()
    )
    tests = {step.name for step in study.compiled.plan.steps if step.has_tests}
    sent = {
        key
        for key, values in plain.values.items()
        if key[2] not in tests and any(value.abs().max() > 0.01 for value in values.values())
    }
    assert exposed(study, plain) >= sent - {("b", 2, "update")} >= {("a", 3, "evaluation")}


def test_masks_are_fresh_and_owe_nothing_to_the_seed(table_study, tmp_path):
    uploads = []
    for name in ("first", "second"):
        examples.run(table_study, tmp_path / name, {"method": "fedavg"}, tap=(tap := Recording()))
        payloads = [packet.payload.data for _, packet in tap.received]
        uploads += [np.frombuffer(data, "<i4") for data in payloads if len(data) > 1000]
    correlations = np.corrcoef(uploads) - np.eye(len(uploads))
    assert len(uploads) == 24
    assert np.abs(correlations).max() < 6 / len(uploads[0]) ** 0.5


@pytest.mark.parametrize("share", [False, True])
def test_the_targets_rows_go_to_the_sites_only_when_shared(table_study, tmp_path, share):
    examples.run(table_study, tmp_path / "run", {"target.share": share}, tap=(tap := Recording()))
    rows = read(tmp_path / "target.csv", table_study.compiled.plan.data, "ignored").x
    sent = b"".join(bytes(packet) for _, packet in tap.sent)
    assert {row.tobytes() in sent for row in rows} == {share}
    transcript = entries_of(tmp_path / "run/coordinator/transcript.sqlite", "coordinator")
    assert any("target rows" in entry.fields for entry in transcript) == share


@pytest.mark.parametrize(
    "keys", slow_except(CASES, {"method": "copa"}, {"method": "gala"}), ids=str
)
def test_the_ledgers_and_the_transcript_hold_exactly_the_bytes_on_the_wire(
    table_study, tmp_path, keys
):
    out = tmp_path / "run"
    examples.run(table_study, out, keys | EVERYTHING, tap=(tap := Recording()))
    transcript = entries_of(out / "coordinator/transcript.sqlite", "coordinator")
    for name in "abcd":
        wire = [bytes(packet) for site, packet in tap.received if site == name]
        expected = [(len(data), hashlib.sha256(data).hexdigest()) for data in wire]
        ledger = entries_of(out / "sites" / name / "ledger.sqlite", name)
        heard = [entry for entry in transcript if entry.sender == name]
        assert [(entry.size, entry.sha256) for entry in ledger] == expected
        assert [(entry.size, entry.sha256) for entry in heard] == expected
        assert {entry.protection for entry in ledger if entry.kind == "Receipt"} == {"masked"}
        # Each side keeps the other's signed head.
        assert decode(bytes.fromhex(heard[-1].evidence))[1].body.ledger.entries == len(ledger) - 1
        assert (
            decode(bytes.fromhex(ledger[-1].evidence))[1].body.transcript.entries
            == len(transcript) - 9
        )
    cohorts = {tuple(json.loads(entry.cohort)) for entry in ledger if entry.kind == "Endorsement"}
    assert cohorts == {tuple("abcd"), tuple("acd")}
    assert not list(out.glob("*keys*"))
