"""Identities and cards on disk. An identity is a folder: the private keys, and the public card."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.errors import InputError
from secure_fed.protocols.identity import Card, Identity
from secure_fed.storage import is_unused, locked, read_json, write_json

FORMAT = 1
KEY_FILE = "private-key.json"
_MAX_CARD_BYTES = 2**16


def create_identity(name: str, folder: Path, days: int) -> tuple[Card, Path]:
    """Make a new identity in an empty folder. Return its card and the card's path."""
    refusal = InputError(
        f"{folder} is not empty, and a key is never replaced; choose another --out"
    )
    if not is_unused(folder):
        raise refusal
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with locked(folder):
        if not is_unused(folder):
            raise refusal
        identity, card_path = Identity.generate(name, days), folder / f"{name}.card"
        public = {"format": FORMAT, "name": name, "card": identity.card.pin}
        private = {
            "tls_key": identity.tls_key.decode(),
            "signing_key": identity.signing_key.private_bytes_raw().hex(),
        }
        write_json(folder / KEY_FILE, public | private, mode=0o600)
        write_json(card_path, public)
    return identity.card, card_path


def load_identity(folder: Path) -> Identity:
    path = folder / KEY_FILE
    if not path.is_file():
        raise InputError(
            f"{folder} holds no identity, since {KEY_FILE} is missing; give the folder from "
            "`secure-fed identity`, or restore that file from a backup"
        )
    if path.stat().st_mode & 0o077:
        raise InputError(f"{path} is open to other users; run: chmod 600 {path}")
    stored = read_json(path, FORMAT)
    try:
        key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(stored["signing_key"]))
        identity = Identity(Card.from_pin(stored["card"]), stored["tls_key"].encode(), key)
        identity.check_keys()
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is damaged; restore it from a backup") from None
    return identity


def load_card(path: Path) -> Card:
    if not path.is_file() or path.stat().st_size > _MAX_CARD_BYTES:
        raise InputError(f"{path} is not a card; give the NAME.card file of a party's identity")
    stored = read_json(path, FORMAT)
    if "signing_key" in stored:
        raise InputError(
            f"{path} holds private keys; give the NAME.card file instead. If it was sent to "
            "you, its owner must make a new identity"
        )
    try:
        return Card.from_pin(stored.get("card", ""))
    except ValueError:
        raise InputError(f"{path} is damaged; ask its owner to send it again") from None
