"""A site that computes honestly, and then signs something else in place of its answer."""

import os

import msgspec

from secure_fed.protocols import wire
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import (
    COORDINATOR,
    Delivery,
    EncryptedShare,
    Endorsement,
    Keys,
    Receipt,
    Refusal,
    Reveal,
    Shares,
)
from secure_fed.protocols.wire import Outgoing, Packet, Payload, Signer, decode

SILENT = object()


def faulty(handler, context, name, key, *habits):
    """Each habit maps (request, answer, payload) to what is sent instead, or to None."""
    signer = Signer(context, name, key)

    def handle(request):
        if (packet := handler(request)) is None:
            return None
        asked, message = decode(request.envelope)[1], decode(packet.envelope)[1]
        for habit in habits:
            instead = habit(asked, message.body, bytes(packet.payload.data))
            if instead is SILENT:
                return None
            if callable(instead):
                return instead(packet, key)
            if instead is not None:
                return signer.sign(message.position, COORDINATOR, instead)
        return packet

    return handle


def on(kind, spoil):
    """A habit that spoils each answer of this kind."""
    return lambda asked, body, data: spoil(body, data) if isinstance(body, kind) else None


def padded_packet(packet, key, repeats=20_000):
    """The same message, with its first field repeated, under a valid signature."""
    signed, message = decode(packet.envelope)
    field = b"".join(map(msgspec.msgpack.encode, ("study", message.study)))
    count = len(message.__struct_fields__) + repeats
    content = b"\xdf" + count.to_bytes(4, "big") + field * repeats + signed.content[1:]
    assert msgspec.msgpack.decode(content) == msgspec.msgpack.decode(signed.content)
    signature = key.sign(wire._SIGNING_TAG + content)
    resigned = msgspec.structs.replace(signed, content=content, signature=signature)
    return Packet(packet.payload, msgspec.msgpack.encode(resigned))


def padded(kind):
    return on(kind, lambda body, data: padded_packet)


def silent(kind):
    return on(kind, lambda body, data: SILENT)


def junk_shares(victims=None, junk=lambda sealed: os.urandom(len(sealed))):
    def spoil(body, data):
        shares = (
            EncryptedShare(share.peer, junk(share.sealed))
            if victims is None or share.peer in victims
            else share
            for share in body.shares
        )
        return Outgoing(Shares(tuple(shares)), Payload(data))

    return on(Shares, spoil)


def complaint(*dealers):
    return Outgoing(Refusal(Code.BAD_SHARES, dealers))


def complains_of(*dealers):
    def habit(asked, body, data):
        if not isinstance(asked.body, Delivery):
            return None
        peers = tuple(
            share.peer for share in asked.body.shares if share.peer in dealers or not dealers
        )
        return complaint(*peers) if peers else None

    return habit


def refuses(kind, code=Code.BAD_SUM):
    return on(kind, lambda body, data: Outgoing(Refusal(code)))


def keys_that_are(change):
    return on(Keys, lambda body, data: Outgoing(Keys(change(body.public))))


def payload_that_is(kind, change):
    return on(kind, lambda body, data: Outgoing(body, Payload(change(data))))


equal_keys = keys_that_are(lambda public: public[:32] * 2 + public[64:])
junk_reveal = payload_that_is(Reveal, lambda data: bytes(len(data)))
junk_key = payload_that_is(Shares, lambda data: os.urandom(len(data)))
wrong_tag = payload_that_is(Receipt, lambda data: bytes(16) + data[16:])
wrong_list = on(Endorsement, lambda body, data: Outgoing(Endorsement(bytes(32), body.receipt)))
