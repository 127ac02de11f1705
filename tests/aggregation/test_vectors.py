"""Whole conversations of one client, frozen, in both forms.

docs/reference/wire-format.md describes the file.
`python -m tests.aggregation.test_vectors` writes it, for a new wire version.
"""

import hashlib
import hmac
import json
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.msgpack import decode as unpack
from msgspec.msgpack import encode as pack
from msgspec.structs import replace

from secure_fed.aggregation import Client, ProtocolError, Roster, SigningKey
from secure_fed.protocols.messages import (
    Delivery,
    KeyList,
    OpenRequest,
    PairKey,
    Position,
    Start,
    SurvivorList,
)
from secure_fed.protocols.wire import Outgoing, Packet, decode
from tests.aggregation.parties import Run

FILE = Path(__file__).with_name("vectors.json")
FORMS = {"one round trip": 4, "three round trips": 3}


@contextmanager
def drawing(urandom):
    with ExitStack() as stack:
        for module in (
            "masked.double_masking",
            "masked.shamir",
            "masked.one_trip",
            "common_secret",
        ):
            source = SimpleNamespace(urandom=urandom)
            stack.enter_context(patch(f"secure_fed.protocols.{module}.os", source))
        yield


def spoilt(run, request):
    """What is wrong, the code that it must draw, and the request that has it."""
    packet = Packet.parse(request)
    message = decode(packet.envelope)[1]
    body, here = message.body, message.position

    def signed(instead, position=here):
        return bytes(run.server._signer.sign(position, "a", Outgoing(instead, packet.payload)))

    match body:
        case Start(keys=KeyList(keys=[*most, last])):
            low = run.clients["d"]._signer.sign(here, "coordinator", Outgoing(PairKey(bytes(32))))
            for why, code, keys in (
                ("a site is not on the key list", "too-few", most),
                ("a site is on it twice", "replayed", [*most, most[0]]),
                ("a key is not signed", "forged", [*most, replace(last, signature=bytes(64))]),
                ("a key has low order", "bad-keys", [*most, decode(low.envelope)[0]]),
            ):
                yield why, code, signed(replace(body, keys=KeyList(tuple(keys))))
        case Start(keys=KeyList()):
            yield "the last sum's id is used again", "replayed", signed(body, Position(1, 0))
            yield "shares are delivered", "bad-keys", signed(replace(body, keys=Delivery(())))
        case Start(keys=Delivery(shares=shares)):
            later = Position(here.round + 1, 0)
            yield "the keys are used for another sum", "missing-keys", signed(body, later)
            yield "too few dealt", "too-few", signed(replace(body, keys=Delivery(shares[:1])))
            yield "it is one round trip", "bad-keys", signed(replace(body, keys=KeyList(())))
        case SurvivorList():
            yield "early keys are asked for this sum", "replayed", signed(replace(body, ahead=here))
            yield "too few survive", "too-few", signed(replace(body, receipts=body.receipts[:2]))
        case OpenRequest():
            yield "both secrets are demanded", "both-shares", signed(replace(body, keys_of=("b",)))
            few = body.endorsements[:2]
            yield "there is no quorum", "too-few", signed(replace(body, endorsements=few))


def converse(threshold):
    run, steps = Run(threshold=threshold), []
    respond = run.respond

    def recorded(name, request):
        draws = []
        with drawing(lambda size: draws.append(os.urandom(size)) or draws[-1]):
            answer = respond(name, request)
        if name == "a":
            bad = [{"why": w, "code": c, "request": r.hex()} for w, c, r in spoilt(run, request)]
            drawn = [draw.hex() for draw in draws]
            steps.append(
                {"bad": bad, "request": request.hex(), "random": drawn, "answer": answer.hex()}
            )
        return answer

    run.respond = recorded
    totals = [run.sum().total.tolist() for _ in range(2)]
    return {
        "roster": vars(run.roster),
        "signing_key": run.keys["a"]._private.private_bytes_raw().hex(),
        "values": run.values["a"].tolist(),
        "steps": steps,
        "totals": totals,
    }


@pytest.mark.parametrize("form", FORMS)
def test_a_client_refuses_each_bad_request_and_then_gives_the_committed_answer(form):
    vector = json.loads(FILE.read_text())[form]
    key = SigningKey(Ed25519PrivateKey.from_private_bytes(bytes.fromhex(vector["signing_key"])))
    client = Client(Roster(**vector["roster"]), "a", key, record=None)
    for step in vector["steps"]:
        for bad in step["bad"]:
            with pytest.raises(ProtocolError, match=bad["code"]):
                client.respond(bytes.fromhex(bad["request"]), vector["values"])
        draws = map(bytes.fromhex, step["random"])
        with drawing(lambda size, draws=draws: next(draws)):
            answer = client.respond(bytes.fromhex(step["request"]), vector["values"])
        assert answer.hex() == step["answer"]
    assert sum(len(step["bad"]) for step in vector["steps"]) >= 6


def test_the_manuals_formulas_give_the_upload_in_one_round_trip():
    def label(*context):
        return pack(["secure-fed/1", *context])

    def digest(*context):
        return hashlib.sha256(label(*context)).digest()

    def expand(key, info):
        return hmac.digest(key, info + b"\x01", "sha256")

    def derive(secret, *context):
        return expand(hmac.digest(bytes(32), secret, "sha256"), label(*context))

    def prg(key, size):
        counter = modes.CTR((2).to_bytes(16))
        return Cipher(algorithms.AES(key), counter).encryptor().update(bytes(size))

    def parsed(text):
        wire = bytes.fromhex(text)
        start = -4 - int.from_bytes(wire[-4:])
        return wire[:start], unpack(unpack(wire[start:-4])[1])

    vector = json.loads(FILE.read_text())["one round trip"]
    prepare, first, second = vector["steps"]
    dealt = unpack(parsed(first["request"])[1]["body"]["secret"][1])
    offered = X25519PrivateKey.from_private_bytes(bytes.fromhex(prepare["random"][1]))
    channel = digest("common secret's channel", dealt["study"], dealt["run"])
    agreed = offered.exchange(X25519PublicKey.from_public_bytes(dealt["body"]["public"]))
    cipher = AESGCM(derive(agreed, "channel", channel, ["a", dealt["sender"]]))
    common = cipher.decrypt(bytes(12), dict(dealt["body"]["shares"])["a"], None)
    own = X25519PrivateKey.from_private_bytes(bytes.fromhex(prepare["random"][0]))
    offers = [unpack(signed[1]) for signed in parsed(first["request"])[1]["body"]["keys"]["keys"]]
    keys = {offer["sender"]: offer["body"]["public"] for offer in offers}
    start = parsed(second["request"])[1]
    sum_id = hashlib.sha256(pack([start["study"], start["run"], start["position"][:2]])).digest()
    broadcast = digest("broadcast", [[p["name"], p["digest"]] for p in start["body"]["parts"]])
    listed = digest("keys", sorted(keys.items()))
    tie = digest("one-trip mask", sum_id, broadcast, listed, digest("common secret", common))
    words = np.rint(np.array(vector["values"]) * ((2**31 - 1) // 4)).astype("<u4")
    words = np.append(words, np.zeros(2, "<u4"))  # it has neither clipped nor withheld
    key = derive(common, "checks", sum_id, broadcast)
    matrix = np.frombuffer(prg(derive(key, "tag rows"), 8 * len(words)), np.int8).reshape(-1, 8)
    weights = np.frombuffer(prg(derive(key, "tag products"), 64), "<u8").astype(object)
    pad = int.from_bytes(prg(derive(key, "tag pads"), 32))
    tag = weights @ (words.astype(object) @ matrix) + pad
    words = np.append(words, np.frombuffer((tag % (2**89 - 1)).to_bytes(12, "little"), "<u2"))
    for peer in "bcd":
        shared = own.exchange(X25519PublicKey.from_public_bytes(keys[peer]))
        secret = derive(shared, "pair secret", ["a", peer])
        words += np.frombuffer(prg(expand(secret, tie), words.nbytes), "<u4")
    assert parsed(second["answer"])[0] == words.tobytes()


if __name__ == "__main__":
    made = {form: converse(threshold) for form, threshold in FORMS.items()}
    FILE.write_text(json.dumps(made, indent=1) + "\n")
