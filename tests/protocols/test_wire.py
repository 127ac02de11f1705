import hashlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import COORDINATOR, Receipt
from secure_fed.protocols.wire import _SIGNING_TAG, Outgoing, Packet, Payload, decode
from tests.protocols.parties import Parties

PARTIES = Parties()
PACKET = PARTIES.sign("a", Outgoing(Receipt(bytes(32), bytes(32)), Payload(b"upload")))


def received(wire, sender="a"):
    return PARTIES.context.open(Packet.parse(wire), sender=sender, recipient=COORDINATOR)


def test_a_packet_survives_the_wire_and_its_digest_is_that_of_its_bytes():
    wire = bytes(PACKET)
    assert bytes(received(wire).payload) == b"upload"
    assert (PACKET.size, PACKET.digest()) == (len(wire), hashlib.sha256(wire).digest())


def test_any_changed_or_missing_byte_is_refused():
    wire = bytes(PACKET)
    for place in range(len(wire)):
        flipped = wire[:place] + bytes([wire[place] ^ 1]) + wire[place + 1 :]
        for damaged in (flipped, wire[:place], wire[place + 1 :]):
            with pytest.raises(ViolationError):
                received(damaged)


@settings(max_examples=300)
@given(st.binary(max_size=40), st.integers(0, 300), st.integers(0, 40))
def test_the_parser_raises_nothing_but_violations(noise, place, cut):
    signed, _ = decode(PACKET.envelope)
    content = signed.content[:place] + noise + signed.content[place + cut :]
    envelope = msgspec.msgpack.encode(msgspec.structs.replace(signed, content=content))
    if content != signed.content:
        with pytest.raises(ViolationError):
            received(bytes(Packet(PACKET.payload, envelope)))


RESPELLINGS = {
    "a repeated field": lambda c: b"\x88\xa3run\xa1x" + c[1:],
    "an unknown field": lambda c: b"\x88\xa3pad\xa1x" + c[1:],
    "a repeated field in the body": lambda c: c.replace(b"body\x84", b"body\x85" + c[-41:]),
    "fields in another order": lambda c: b"\x87\xa3run\xa3run" + c[1:].replace(b"\xa3run" * 2, b""),
    "a longer count": lambda c: b"\xde\x00\x07" + c[1:],
    "a longer string": lambda c: c.replace(b"sender\xa1a", b"sender\xd9\x01a"),
    "a longer number": lambda c: c.replace(b"position\x93\x02", b"position\x93\xcc\x02"),
    "bytes after the end": lambda c: c + b"\xc0",
}


def resigned(content):
    signature = PARTIES.keys["a"].sign(_SIGNING_TAG + content)
    return msgspec.structs.replace(decode(PACKET.envelope)[0], content=content, signature=signature)


@pytest.mark.parametrize("respelling", RESPELLINGS)
def test_a_signed_message_has_one_spelling_whether_it_is_sent_or_relayed(respelling):
    content = decode(PACKET.envelope)[0].content
    assert PARTIES.context.verify(resigned(content))
    signed = resigned(RESPELLINGS[respelling](content))
    with pytest.raises(ViolationError, match="malformed"):
        received(bytes(Packet(PACKET.payload, msgspec.msgpack.encode(signed))))
    with pytest.raises(ViolationError, match="malformed"):
        PARTIES.context.verify(signed)


def test_the_envelope_has_one_spelling_too():
    with pytest.raises(ViolationError, match="canonical"):
        received(bytes(Packet(PACKET.payload, b"\xdc\x00\x03" + PACKET.envelope[1:])))


def test_one_site_cannot_speak_as_another():
    with pytest.raises(ViolationError, match="not from b"):
        received(bytes(PACKET), sender="b")


def test_another_wire_version_is_named():
    signed = msgspec.structs.replace(decode(PACKET.envelope)[0], version=99)
    with pytest.raises(ViolationError, match="wire version 99"):
        decode(msgspec.msgpack.encode(signed))


def test_a_part_that_is_held_is_not_sent_again():
    first, second = (
        Broadcast({"model": b"big", "notes": b"1"}),
        Broadcast({"model": b"big", "notes": b"2"}),
    )
    request = second.start(set(first.digests.values()))
    assert bytes(request.payload.data) == b"2"
    assert first.followed_by(request.body.parts, request.payload.data).digest == second.digest
    with pytest.raises(ViolationError) as caught:
        Broadcast({}).followed_by(request.body.parts, request.payload.data).part("model")
    assert caught.value.code is Code.MISSING_BROADCAST
    with pytest.raises(ViolationError, match="does not match"):
        first.followed_by(request.body.parts, memoryview(b"3"))
