import numpy as np
import pytest
from tenseal import sealapi

from secure_fed import secure_sum
from secure_fed.protocols.ckks import ciphertexts
from secure_fed.protocols.ckks import workers as ckks_workers
from secure_fed.protocols.ckks.backend import CkksCoordinator
from secure_fed.protocols.ckks.ciphertexts import SLOTS, SecretKey
from secure_fed.protocols.ckks.tags import TAG_BYTES, tags_of
from secure_fed.protocols.errors import AttemptFailedError, Code, ViolationError
from secure_fed.protocols.fixed_point import TAG_WORDS, Contribution, Layout, Segment
from secure_fed.protocols.messages import COORDINATOR, OpenRequest, Phase, Receipt
from secure_fed.protocols.wire import Outgoing, Payload, Signer, decode
from secure_fed.transport.local import LocalSum

SIZE = SLOTS + 5


@pytest.mark.parametrize("size", [1, SLOTS // 2, SLOTS // 2 + 1, SLOTS - 1, SLOTS, SLOTS + 1])
def test_lengths_around_the_slot_count(size):
    vectors = list(np.random.default_rng(size).uniform(-1, 1, (4, size)))
    assert (
        secure_sum(vectors, "ckks", drop=[0]).tobytes()
        == secure_sum(vectors, "plain", drop=[0]).tobytes()
    )


@pytest.mark.parametrize("sites", [3, 4, 5, 32, pytest.param(256, marks=pytest.mark.slow)])
def test_every_slot_at_its_bound(sites):
    # One ciphertext each: all high, all low, and the signs that line up in each other way.
    patterns = [[1], [-1], [1, -1], [-1, 1], [1, 1, -1, -1]]
    vector = np.concatenate([np.resize(pattern, SLOTS) for pattern in patterns]) * 3.0
    total = secure_sum([vector] * sites, "ckks", bound=3)
    assert total.tobytes() == secure_sum([vector] * sites, "plain", bound=3).tobytes()
    np.testing.assert_allclose(total, sites * vector)


class Opening:
    """A sum in which the coordinator may swap what it hands the opener."""

    def __init__(self, swap=lambda self, total: total, leaves=None):
        rng, layout = np.random.default_rng(0), Layout([Segment("x", (SIZE,), 1.0)], 4)
        values = {
            name: Contribution(layout, {"x": rng.uniform(-0.2, 0.2, SIZE)}) for name in "abcd"
        }
        self.local, self.swap = LocalSum(values, "ckks", 3, leaves or {}), swap
        self.uploads, self.wire, self.openers = {}, b"", []
        self.local.handlers = {n: self._tap(n, h) for n, h in self.local.handlers.items()}

    def _tap(self, name, handler):
        def tapped(request):
            message, local = decode(request.envelope)[1], self.local
            if isinstance(message.body, OpenRequest):
                self.openers.append(name)
                self.total = bytes(request.payload.data)
                swapped = Outgoing(message.body, Payload(self.swap(self, self.total)))
                signer = Signer(local._context, COORDINATOR, local._keys[COORDINATOR])
                request = signer.sign(message.position, name, swapped)
            if answer := handler(request):
                self.wire += bytes(answer)
                if isinstance(decode(answer.envelope)[1].body, Receipt):
                    self.uploads[name] = bytes(answer.payload.data)
            return answer

        return tapped

    def added(self, *parts):
        half = CkksCoordinator(self.local._spec)
        for part in parts:
            half.accumulate(memoryview(part))
        return bytes(half.to_open())


def shifted(opening, total, slot=0, by=1.0):
    """Anyone can add a known plaintext to a ciphertext."""
    context, plain = ciphertexts._context(), sealapi.Plaintext()
    terms, slots = list(ciphertexts.load(memoryview(total)[TAG_BYTES:], 2)), np.zeros(SLOTS)
    slots[slot % SLOTS] = by
    sealapi.CKKSEncoder(context).encode(slots.view(complex).tolist(), 2.0**27, plain)
    sealapi.Evaluator(context).add_plain_inplace(terms[slot // SLOTS], plain)
    ciphertexts.dump(terms, changed := bytearray(total[:TAG_BYTES]))
    return bytes(changed)


def from_another_sum(*_):
    (other := Opening()).local.run()
    return other.total


FORGERIES = {
    "one site's upload": lambda o, total: o.uploads["a"],
    "one site's, with the true tags": lambda o, total: total[:16] + o.uploads["a"][16:],
    "a sum without one survivor": lambda o, total: o.added(*(o.uploads[n] for n in "abc")),
    "scaled": lambda o, total: o.added(*o.uploads.values(), *o.uploads.values()),
    "shifted by one": shifted,
    "shifted by 2^31": lambda o, total: shifted(o, total, by=2.0**31),
    "shifted by 2^32": lambda o, total: shifted(o, total, by=2.0**32),
    "another sum": from_another_sum,
    "empty": lambda o, total: b"",
    "short": lambda o, total: total[:-1],
    "long": lambda o, total: total + b"\0",
    "damaged tag": lambda o, total: bytes([total[0] ^ 1]) + total[1:],
    "damaged header": lambda o, total: total[:20] + bytes(8) + total[28:],
    "damaged body": lambda o, total: total[:9000] + bytes([total[9000] ^ 1]) + total[9001:],
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_the_opener_refuses_all_but_the_true_sum_with_one_code(forgery):
    with pytest.raises(ViolationError) as caught:
        Opening(FORGERIES[forgery]).local.run()
    assert caught.value.code is Code.BAD_SUM


@pytest.mark.parametrize(
    "swap",
    [
        lambda o, total: o.added(*o.uploads.values()),
        lambda o, total: shifted(o, total, by=0.25),
        lambda o, total: shifted(o, total, slot=SIZE + TAG_WORDS, by=77),
    ],
    ids=["rebuilt", "a fraction", "an uncovered slot"],
)
def test_the_opener_releases_only_rounded_covered_slots(swap):
    assert (
        Opening(swap).local.run().values["x"].tobytes()
        == Opening().local.run().values["x"].tobytes()
    )


def test_openers_are_asked_until_two_agree():
    (opening := Opening()).local.run()
    assert opening.openers == list("bc")
    opening = Opening(leaves=dict.fromkeys("bd", Phase.UNMASKING))
    assert opening.local.run().survivors == tuple("abcd")
    assert opening.openers == list("bcda")
    with pytest.raises(AttemptFailedError, match="unmasking phase"):
        Opening(leaves=dict.fromkeys("abd", Phase.UNMASKING)).local.run()


def test_the_key_reaches_neither_the_coordinator_nor_a_file(monkeypatch):
    made, init, dump, filed = [], SecretKey.__init__, ciphertexts.dump, []

    def noted(self, stored=None):
        init(self, stored)
        made.append(self.stored)

    monkeypatch.setattr(SecretKey, "__init__", noted)
    monkeypatch.setattr(
        ciphertexts, "dump", lambda terms, into: (dump(terms, into), filed.append(bytes(into)))
    )
    (opening := Opening()).local.run()
    assert len(set(made)) == 2  # one for each dealer
    assert not any(key[3000:3032] in opening.wire + b"".join(filed) for key in made)
    assert not any(upload[:TAG_BYTES] in opening.total for upload in opening.uploads.values())


def test_a_damaged_upload_leaves_the_total_as_it_was():
    (opening := Opening()).local.run()
    half = CkksCoordinator(opening.local._spec)
    for name, upload in opening.uploads.items():
        for damaged in (upload[:-1], upload[:-80] + b"\xff" * 80, b"") if name == "b" else ():
            with pytest.raises(ViolationError):
                half.accumulate(memoryview(damaged))
        half.accumulate(memoryview(upload))
    assert bytes(half.to_open()) == opening.total


def test_tags_add_as_signed_integers_do():
    x, y = np.random.default_rng(0).integers(-(2**30), 2**30, (2, 70_000), np.int32)
    both = tags_of(bytes(32), x, ["a"]) + tags_of(bytes(32), y, ["b"])
    assert both.tolist() == tags_of(bytes(32), x + y, ["a", "b"]).tolist()
    assert both.tolist() != tags_of(bytes(32), x + y, ["a", "c"]).tolist()


def test_worker_processes_give_what_one_process_does(monkeypatch):
    key, integers = SecretKey(), np.arange(-5000, 5000, dtype=np.int32)
    monkeypatch.setattr(ckks_workers, "_CIPHERTEXTS_A_WORKER", 1)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    pieces = ckks_workers.encrypt(key, integers)
    data = bytearray(b"".join(pieces))
    slots, sound = ckks_workers.decrypt(key, memoryview(data), 3)
    assert (len(pieces), sound, slots[:10_000].tolist()) == (2, True, integers.tolist())
    data[-200:-100] = b"\xff" * 100  # past the prime, in the second worker's share
    assert not ckks_workers.decrypt(key, memoryview(data), 3)[1]
