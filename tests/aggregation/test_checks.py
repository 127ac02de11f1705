"""A client checks a result, and gets the total or a typed error."""

import msgspec
import numpy as np
import pytest

from secure_fed.aggregation import ProtocolError, TotalError, Weighted
from secure_fed.aggregation.result import ShownTotal
from secure_fed.aggregation.terms import SumTerms
from secure_fed.protocols.wire import Outgoing, Packet, Payload, decode
from tests.aggregation.parties import LIKE, Run


def evidence_of(run, leaves=None, **options):
    sum_ = run.start(**options)
    return run.finish(sum_, leaves), sum_.evidence()


def changed(evidence, **changes):
    return msgspec.msgpack.encode(msgspec.structs.replace(ShownTotal.parse(evidence), **changes))


@pytest.mark.parametrize(("threshold", "bits"), [(4, 32), (3, 16)])
def test_a_restarted_client_gets_the_servers_own_result(tmp_path, threshold, bits):
    run = Run(threshold=threshold, folder=tmp_path)
    run.values = {name: Weighted({"w": own}, 7) for name, own in run.values.items()}
    result, evidence = evidence_of(run, like={"w": LIKE}, bits=bits, max_weight=10)
    checked = run.client("b").check(evidence)
    assert checked.total["w"].tolist() == result.total["w"].tolist()
    assert (checked.weight, checked.clients) == (28, tuple("abcd"))


def test_whatever_the_server_changes_is_refused():
    run = Run(threshold=3)
    old = evidence_of(run)[1]
    evidence = evidence_of(run)[1]
    total, wider = bytes(ShownTotal.parse(evidence).total), SumTerms.of(LIKE, 2.0, 32, None)
    for bad in (
        old,
        b"",
        evidence[:-1],
        changed(old, number=2),
        changed(evidence, total=bytes([total[0] ^ 1]) + total[1:]),
        changed(evidence, total=total[4:]),
        changed(evidence, clients=tuple("abc")),
        changed(evidence, clients=tuple("abcz")),
        changed(evidence, broadcast=bytes(32)),
        changed(evidence, terms=msgspec.msgpack.encode(wider)),
    ):
        with pytest.raises(TotalError, match=r"^the server: "):
            run.clients["a"].check(bad)
    assert run.is_exact(run.clients["a"].check(old, 1))
    with pytest.raises(ProtocolError, match="lacks"):
        run.client("a").check(evidence, 2)


def test_a_client_that_dropped_out_can_check_the_others_sum():
    run = Run(threshold=3)
    run.sum()
    result, evidence = evidence_of(run, {"d": 1})
    assert run.clients["d"].check(evidence, 2).clients == result.clients == tuple("abc")


def test_a_damaged_upload_is_noticed():
    run = Run()
    sum_, requests = run.until_upload()
    packet = Packet.parse(run.respond("a", requests["a"]))
    message, junk = decode(packet.envelope)[1], Payload(bytes(len(packet.payload.data)))
    signer = run.clients["a"]._signer
    sum_.receive(
        "a", bytes(signer.sign(message.position, "coordinator", Outgoing(message.body, junk)))
    )
    run.finish(sum_, {"a": 1}, requests)
    with pytest.raises(TotalError):
        run.clients["b"].check(sum_.evidence())


def test_a_sum_from_which_an_array_was_withheld_is_not_passed_as_checked():
    run = Run(clip=True)
    run.values["c"] = np.full(5, np.nan)
    with pytest.raises(TotalError, match="withheld"):
        run.clients["a"].check(evidence_of(run)[1])
