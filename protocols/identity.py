"""A party's keys, and the public card by which others know it.

The card is a self-signed P-256 certificate for TLS that also names the party's Ed25519
key for messages. It can sign no other certificate, so to trust it is to pin it.

The coordinator gives all cards to TLS as its trusted certificates. TLS finds one by its subject,
ignoring case and spacing, and stops loading them at one that it cannot read. So a study takes only
standard cards, whose subjects are alike to TLS only if they are equal, and no two with one subject.
"""

import base64
import hashlib
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

TLS_NAME = "secure-fed.invalid"  # every card's host name: pins identify a party, not addresses

_KEY_URI = "urn:secure-fed:ed25519:"
_NAME_URI = "urn:secure-fed:name:"
_CLOCK_SLACK = timedelta(days=1)
_SUBJECT = re.compile(r"CN=([0-9a-f]{24})")


@dataclass(frozen=True)
class Card:
    """A party's public name and keys. Two parties trust each other by pinning these."""

    name: str
    certificate: x509.Certificate
    signing_key: Ed25519PublicKey

    @classmethod
    def from_pin(cls, pin: str) -> "Card":
        """Parse a card from its pin, or raise `ValueError`."""
        try:
            certificate = x509.load_der_x509_certificate(base64.b64decode(pin, validate=True))
            certificate.verify_directly_issued_by(certificate)
            extensions = certificate.extensions
            if extensions.get_extension_for_class(x509.BasicConstraints).value.ca:
                raise ValueError("it could sign other certificates")
            names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            name, key = names.get_values_for_type(x509.UniformResourceIdentifier)
            return cls(
                bytes.fromhex(name.removeprefix(_NAME_URI)).decode(),
                certificate,
                Ed25519PublicKey.from_public_bytes(bytes.fromhex(key.removeprefix(_KEY_URI))),
            )
        except Exception as error:  # parsing, verifying and each extension raise their own kinds
            raise ValueError("not a card") from error

    @property
    def der(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.DER)

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def pin(self) -> str:
        return base64.b64encode(self.der).decode()

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.der)

    @property
    def expires(self) -> datetime:
        return self.certificate.not_valid_after_utc

    def is_current(self) -> bool:
        return self.certificate.not_valid_before_utc <= datetime.now(UTC) <= self.expires

    def is_standard(self) -> bool:
        """Whether `Identity.generate` could have made this card. It is rebuilt and compared."""
        given = self.certificate
        try:
            subject, key = _SUBJECT.fullmatch(given.subject.rfc4514_string()), given.public_key()
            if not (subject and isinstance(key, ec.EllipticCurvePublicKey)):
                return False
            again = (
                _draft(self.name, subject[1], key, self.signing_key)
                .serial_number(given.serial_number)
                .not_valid_before(given.not_valid_before_utc)
                .not_valid_after(given.not_valid_after_utc)
                .sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
            )
        except (ValueError, TypeError):
            return False
        return (
            isinstance(key.curve, ec.SECP256R1)
            and again.tbs_certificate_bytes == given.tbs_certificate_bytes
            and self.der.endswith(b"\0" + given.signature)  # a whole number of bytes
        )

    def unique_parts(self) -> dict[str, bytes]:
        """Return the parts of a standard card that no other card of a study may share."""
        tls_key = self.certificate.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        return {
            "subject": self.certificate.subject.public_bytes(),
            "TLS key": tls_key,
            "signing key": self.signing_key.public_bytes_raw(),
        }


def _draft(
    name: str, common_name: str, tls_key: ec.EllipticCurvePublicKey, signing_key: Ed25519PublicKey
) -> x509.CertificateBuilder:
    """Build a card without its serial number, dates and signature. Enrolled cards must match it."""
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    names = [
        x509.DNSName(TLS_NAME),
        x509.UniformResourceIdentifier(_NAME_URI + name.encode().hex()),
        x509.UniformResourceIdentifier(_KEY_URI + signing_key.public_bytes_raw().hex()),
    ]
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    return (
        x509.CertificateBuilder(subject, subject, tls_key)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    )


def fingerprint(der: bytes) -> str:
    """Return 120 bits of a certificate's SHA-256 in base 32, which is easy to read aloud."""
    letters = base64.b32encode(hashlib.sha256(der).digest()[:15]).decode()
    return "-".join(letters[start : start + 4] for start in range(0, 24, 4))


@dataclass(frozen=True, repr=False)
class Identity:
    """A party's card with its private keys. It has no `repr`, so that no log can show them."""

    card: Card
    tls_key: bytes  # PEM
    signing_key: Ed25519PrivateKey

    @classmethod
    def generate(cls, name: str, days: int, now: datetime | None = None) -> "Identity":
        now = now or datetime.now(UTC)
        tls_key, signing_key = ec.generate_private_key(ec.SECP256R1()), Ed25519PrivateKey.generate()
        certificate = (
            _draft(name, secrets.token_hex(12), tls_key.public_key(), signing_key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SLACK)
            .not_valid_after(now + timedelta(days=days))
            .sign(tls_key, hashes.SHA256())
        )
        pem = tls_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return cls(Card(name, certificate, signing_key.public_key()), pem, signing_key)

    def check_keys(self) -> None:
        """Raise `ValueError` unless the private keys are those that the card names."""
        tls = serialization.load_pem_private_key(self.tls_key, None).public_key()
        card, signing = self.card, self.signing_key.public_key()
        if (tls, signing) != (card.certificate.public_key(), card.signing_key):
            raise ValueError("the keys are not the card's")
