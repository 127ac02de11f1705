"""No party's card can lock another party out, or pass for it."""

import base64
import json
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from cryptography.x509.name import _ASN1Type
from cryptography.x509.oid import NameOID

from secure_fed import Study
from secure_fed.errors import InputError
from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study import roster
from secure_fed.study.identities import load_card
from secure_fed.transport.rpc.dialer import RefusedError
from tests.transport.network import Network

HONEST = {name: Identity.generate(name, 2) for name in (COORDINATOR, *"abcd")}
IRREGULAR = "a's card was not made by `secure-fed identity`"


def tls_key(name):
    return load_pem_private_key(HONEST[name].tls_key, None)


def common_name(name):
    return HONEST[name].card.certificate.subject.rfc4514_string().removeprefix("CN=")


def subject_of(text, kind=_ASN1Type.UTF8String):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text, kind)])


def altered(*, subject=None, key=None, signing=None, ca=False, issuer=None, extra=None):
    """Site a's certificate with some of its parts changed, and its TLS key."""
    own, key = HONEST["a"].card, key or tls_key("a")
    subject, now = subject or own.certificate.subject, datetime.now(UTC)
    _, names, uses = (extension.value for extension in own.certificate.extensions)
    if signing:
        names = x509.SubjectAlternativeName(
            [*names[:2], HONEST[signing].card.certificate.extensions[1].value[2]]
        )
    issuer_name = HONEST[issuer].card.certificate.subject if issuer else subject
    builder = (
        x509.CertificateBuilder(issuer_name, subject, key.public_key(), 7)
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.BasicConstraints(ca, None), critical=True)
        .add_extension(names, critical=False)
        .add_extension(uses, critical=False)
    )
    if extra:
        builder = builder.add_extension(extra, critical=True)
    return builder.sign(tls_key(issuer) if issuer else key, hashes.SHA256()), key


def identity_of(certificate, key):
    own = HONEST["a"]
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Identity(Card("a", certificate, own.card.signing_key), pem, own.signing_key)


def pin_of(certificate):
    return base64.b64encode(certificate.public_bytes(Encoding.DER)).decode()


@pytest.fixture
def table_study(table_study, tmp_path):
    """With an ε, without which it cannot be enrolled."""
    path = tmp_path / "study.toml"
    path.write_text(path.read_text().replace("[privacy]", "[privacy]\nepsilon = 3"))
    return table_study


def write_cards(a):
    pins = {name: identity.card.pin for name, identity in HONEST.items()} | {"a": a}
    for name, pin in pins.items():
        Path(f"{name}.card").write_text(json.dumps({"format": 1, "name": name, "card": pin}))
    return [f"{name}.card" for name in pins if name != "a"]


B = common_name("b")
ALIKE_TO_TLS = {
    "equal": subject_of(B),
    "upper case": subject_of(B.upper()),
    "spaces": subject_of(f" {B}  "),
    "printable string": subject_of(B, _ASN1Type.PrintableString),
    "UTF-16": subject_of(B, _ASN1Type.BMPString),
}
FAULTS = {
    **{name: ({"subject": subject}, IRREGULAR) for name, subject in ALIKE_TO_TLS.items()},
    "equal": ({"subject": subject_of(B)}, "a and b have the same subject"),
    "Unicode": ({"subject": subject_of("e\u0301" * 12)}, IRREGULAR),
    "the coordinator's subject": (
        {"subject": subject_of(common_name(COORDINATOR))},
        "coordinator and a have the same subject",
    ),
    "TLS key": ({"key": tls_key("b")}, "a and b have the same TLS key"),
    "signing key": ({"signing": "b"}, "a and b have the same signing key"),
    "the coordinator's key": ({"signing": COORDINATOR}, "coordinator and a have the same signing"),
    "another curve": ({"key": ec.generate_private_key(ec.SECP256K1())}, IRREGULAR),
    "another extension": ({"extra": x509.SubjectKeyIdentifier(b"b")}, IRREGULAR),
    "an authority": ({"ca": True}, "is damaged"),
    "issued by another": ({"issuer": "b"}, "is damaged"),
}


@pytest.mark.parametrize(("changes", "message"), FAULTS.values(), ids=FAULTS)
def test_enrolment_and_a_study_refuse_the_card_by_name(command, table_study, changes, message):
    pin = pin_of(altered(**changes)[0])
    others, blank = write_cards(pin), Path("study.toml").read_text()
    status, _, err = command("enroll", "study.toml", "a.card", *others)
    assert (status, message in err, Path("study.toml").read_text()) == (2, True, blank)
    assert command("enroll", "study.toml", *others)[0] == 0
    status, _, err = command("enroll", "study.toml", "a.card")
    assert (status, message in err, len(err.splitlines())) == (2, True, 1)
    with pytest.raises(InputError, match=message):
        roster.pinned_cards(Study.load("study.toml", {"sites.a.card": pin}).compiled.plan.pins)


def test_a_card_with_none_of_those_changes_is_taken(command, table_study):
    others = write_cards(pin_of(altered()[0]))
    assert command("enroll", "study.toml", "a.card", *others)[0] == 0
    assert roster.pinned_cards(Study.load("study.toml").compiled.plan.pins).keys() == HONEST.keys()


def test_a_stored_card_is_standard():
    assert load_card(Path(__file__).parents[1] / "stored/format-1/identity/a.card").is_standard()


def test_a_study_that_pins_a_copy_is_fixed_by_replacing_it(command, table_study):
    good, study = HONEST["a"].card.pin, Path("study.toml")
    command("enroll", study, "a.card", *write_cards(good))
    study.write_text(study.read_text().replace(good, pin_of(altered(subject=subject_of(B))[0])))
    assert command("enroll", study, "c.card")[0] == 0
    assert command("enroll", study, "a.card", "--replace")[0] == 0
    assert roster.pinned_cards(Study.load(study).compiled.plan.pins)["a"].pin == good


def admitted(network, identity):
    try:
        network.dialer(identity).probe()
    except RefusedError:
        return False
    return True


@pytest.mark.parametrize("subject", ALIKE_TO_TLS.values(), ids=ALIKE_TO_TLS)
def test_without_the_check_a_like_subject_locks_a_site_out(tmp_path, subject):
    identities = {"a": identity_of(*altered(subject=subject)), "b": HONEST["b"]}
    with closing(Network(tmp_path, "ab", identities=identities)) as network:
        assert sorted(admitted(network, name) for name in "ab") == [False, True]


def test_a_certificate_that_a_pinned_card_issued_is_not_let_in(tmp_path):
    fresh = ec.generate_private_key(ec.SECP256R1())
    issued = identity_of(*altered(subject=subject_of("0" * 24), key=fresh, issuer="b"))
    with closing(Network(tmp_path, identities=HONEST)) as network:
        assert [admitted(network, who) for who in (issued, "a", "b")] == [False, True, True]
