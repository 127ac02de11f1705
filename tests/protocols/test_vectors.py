"""The wire format, frozen. If this fails, an earlier release can no longer talk to this one.

`python -m tests.protocols.test_vectors` writes the file, for a new wire version.
"""

import hashlib
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols import messages as m
from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.masked.keystream import Mask, apply_masks
from secure_fed.protocols.wire import Outgoing, Packet, Payload, RunContext, Signer, decode
from secure_fed.transport.rpc.frames import Hello, Welcome, frames_of
from tests.protocols.faulty import padded_packet

FILE = Path(__file__).with_name("vectors.json")
KEYS = {n: Ed25519PrivateKey.from_private_bytes(hashlib.sha256(n.encode()).digest()) for n in "ab"}
CONTEXT = RunContext(
    bytes(range(32)), "run", {name: key.public_key() for name, key in KEYS.items()}
)
HERE, DIGEST = m.Position(3, 1), b"\xdd" * 32


def signed(body, payload=b"", context=CONTEXT, key="a"):
    return Signer(context, "a", KEYS[key]).sign(HERE, "b", Outgoing(body, Payload(payload)))


def build():
    receipt, shares, head = (
        m.Receipt(DIGEST, DIGEST),
        (m.EncryptedShare("b", b"box"),),
        m.ChainHead(7, DIGEST),
    )
    keys = signed(m.Keys(b"public"))
    relayed = (decode(keys.envelope)[0],)
    link = m.HistoryLink(HERE, DIGEST, b"\x01", DIGEST)
    bodies = [
        m.Start((m.Part("model", 4, DIGEST, True),), m.Past(2, (link,), relayed)),
        m.SecretQuery(),
        m.SecretOffer(DIGEST, None),
        m.SecretRequest(relayed),
        m.SealedSecret(DIGEST, DIGEST, shares),
        m.Keys(b"public"),
        m.KeyList(relayed),
        m.Shares(shares),
        m.Delivery(shares),
        receipt,
        m.SurvivorList(relayed),
        m.Endorsement(DIGEST, receipt),
        m.OpenRequest(relayed, ("a",), ("b",)),
        m.Reveal(),
        m.Refusal(Code.SITTING_OUT),
        m.Proposal(),
        m.ModelSignature(DIGEST),
        m.Finish(head, relayed),
        m.LedgerHead(head),
    ]
    early = m.EarlyEnd(HERE, "withdrawn", ("b",))
    repeated = Signer(CONTEXT, "a", KEYS["a"]).sign(HERE.again, "b", Outgoing(receipt))
    future = msgspec.msgpack.encode(msgspec.structs.replace(relayed[0], version=m.WIRE_VERSION + 1))
    bad = {
        Code.FORGED: signed(m.Reveal(), key="b"),
        Code.WRONG_RUN: signed(m.Reveal(), context=RunContext(CONTEXT.study, "other", {})),
        Code.WRONG_VERSION: Packet(Payload(), future),
        Code.MALFORMED: signed(m.Receipt(b"short", DIGEST)),
    }
    bad = {code.value: packet for code, packet in bad.items()}
    bad["padded"] = padded_packet(signed(m.Reveal()), KEYS["a"], repeats=1)
    words = np.zeros(1_300_000, np.uint32)
    apply_masks(words, [Mask(derive_key(DIGEST, "self mask", CONTEXT.sum_id(HERE), DIGEST))])
    return {
        "good": {body.kind(): bytes(signed(body, b"data")).hex() for body in bodies},
        "bad": {name: bytes(packet).hex() for name, packet in bad.items()},
        "second_attempt": {
            "receipt": bytes(repeated).hex(),
            "sum_id": CONTEXT.sum_id(HERE.again).hex(),
        },
        "early_end": bytes(signed(m.Finish(head, (), early), b"data")).hex(),
        "hello": msgspec.msgpack.encode(Hello(m.WIRE_VERSION, DIGEST.hex(), "process")).hex(),
        "welcome": msgspec.msgpack.encode(Welcome("0" * 32, "0.1.0")).hex(),
        "frames": [frame.hex() for frame in frames_of(keys)],
        "mask_sha256": hashlib.sha256(words).hexdigest(),
    }


def opened(text):
    return CONTEXT.open(Packet.parse(bytes.fromhex(text)), sender="a", recipient="b")


def test_we_write_the_committed_bytes():
    assert build() == json.loads(FILE.read_text())


def test_we_read_the_good_vectors_and_refuse_the_bad():
    vectors = json.loads(FILE.read_text())
    for kind, text in vectors["good"].items():
        assert opened(text).message.body.kind() == kind
    for code, text in vectors["bad"].items():
        with pytest.raises(ViolationError, match=code):
            opened(text)


if __name__ == "__main__":
    FILE.write_text(json.dumps(build(), indent=1) + "\n")
