"""A faulty site is a dropout, or fails the sum. It never crashes it or makes it wrong."""

import numpy as np
import pytest

from protocols.errors import Code, SumFailedError
from protocols.fixed_point import Contribution, Layout, Segment
from protocols.local import LocalSum
from protocols.messages import COORDINATOR, Keys, Receipt, Refusal, Reveal, Shares
from protocols.wire import Outgoing, Packet, Payload, Signer, decode


def sum_with_fault(kind, spoil):
    """Site a's answer of this kind goes through `spoil`, and is then signed by it."""
    layout = Layout([Segment("x", (3,), 8.0)], 4)
    values = {n: Contribution(layout, {"x": np.full(3, 2.0**i)}) for i, n in enumerate("abcd")}
    local = LocalSum(values, "masked", 3, {})
    honest, signer = local.handlers["a"], Signer(local._context, "a", local._keys["a"])

    def faulty(request):
        packet = honest(request)
        message = decode(packet.envelope)[1]
        if not isinstance(message.body, kind):
            return packet
        spoilt = spoil(message.body, bytes(packet.payload.data))
        if isinstance(spoilt, Packet):
            return spoilt
        return signer.sign(message.position, COORDINATOR, spoilt)

    local.handlers["a"] = faulty
    return local.run()


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        (Keys, lambda body, data: Outgoing(Keys(bytes(96)))),
        (Keys, lambda body, data: Outgoing(Keys(b"short"))),
        (Shares, lambda body, data: Outgoing(Shares(body.boxes[1:]))),
        (Shares, lambda body, data: Outgoing(Refusal(Code.SITTING_OUT))),
        (Receipt, lambda body, data: Outgoing(body, Payload(data[:-1]))),
        (Receipt, lambda body, data: Outgoing(Receipt(bytes(32), body.keys), Payload(data))),
        (Receipt, lambda body, data: Packet(Payload(data), b"noise")),
        (Receipt, lambda body, data: Outgoing(Reveal())),
    ],
)
def test_a_bad_answer_is_a_dropout(kind, spoil):
    total = sum_with_fault(kind, spoil)
    assert total.survivors == tuple("bcd")
    np.testing.assert_allclose(total.values["x"], 14)


def test_a_wrong_share_fails_the_sum():
    with pytest.raises(SumFailedError, match="inconsistent"):
        sum_with_fault(Reveal, lambda body, data: Outgoing(body, Payload(bytes(len(data)))))
