"""The people who may log in to a console. Only scrypt hashes of their passwords are stored."""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from werkzeug.security import generate_password_hash

from secure_fed.errors import InputError
from secure_fed.storage import read_json, write_json
from secure_fed.study.checks import SITE_NAME

FORMAT = 1
ACCOUNTS_FILE = "accounts.json"
SHORTEST_PASSWORD = 12

_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"  # none that can be taken for another


class Accounts:
    """The accounts in a service's `state` folder. Each call reads the file afresh."""

    def __init__(self, state: Path) -> None:
        self._path = state / ACCOUNTS_FILE

    def hashes(self) -> dict[str, str]:
        """Return each account's name, and the hash of its password."""
        if not self._path.exists():
            return {}
        try:
            return msgspec.convert(read_json(self._path, FORMAT).get("accounts"), dict[str, str])
        except msgspec.ValidationError:
            raise InputError(f"{self._path} is damaged; delete it, and add the accounts") from None

    def create(self, name: str, *, reset: bool = False) -> str:
        """Make an account or, with `reset`, replace its password. Returns the new password."""
        if not SITE_NAME.fullmatch(name := name.strip()):
            raise InputError(f"{name!r:.70} cannot name an account; use letters, digits and spaces")
        groups = ("".join(secrets.choice(_LETTERS) for _ in range(5)) for _ in range(4))
        password = "-".join(groups)
        with self._changing() as hashes:
            if name in hashes and not reset:
                raise InputError(f"{name} has an account; to replace its password, add --reset")
            hashes[name] = generate_password_hash(password)
        return password

    def set_password(self, name: str, password: str) -> None:
        """Replace a password with one that its owner chose."""
        if len(password) < SHORTEST_PASSWORD:
            raise InputError(f"a password needs at least {SHORTEST_PASSWORD} characters")
        with self._changing(name) as hashes:
            hashes[name] = generate_password_hash(password)

    def remove(self, name: str) -> None:
        """Delete an account, which also ends its sessions."""
        with self._changing(name) as hashes:
            del hashes[name]

    @contextmanager
    def _changing(self, existing: str | None = None) -> Iterator[dict[str, str]]:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            hashes = self.hashes()
            if existing is not None and existing not in hashes:
                raise InputError(f"there is no account {existing!r:.70}; check the name")
            yield hashes
            write_json(self._path, {"format": FORMAT, "accounts": hashes}, mode=0o600)
