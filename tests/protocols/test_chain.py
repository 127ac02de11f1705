import sqlite3
from contextlib import closing
from dataclasses import fields

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.ledger import chain
from secure_fed.ledger.chain import BrokenChainError, ChainLog, Entry, Header, read_chain

KEY = Ed25519PrivateKey.generate()
HEADER = Header("a", "run", "digest", "{}", "{}")


def entry(number):
    return Entry("now", "run", number, 0, "a", "coordinator", "Keys", "[]", "public", 1, "00")


@pytest.fixture
def path(tmp_path):
    for numbers in ((1, 2), (3,)):  # reopened in between
        with closing(ChainLog(tmp_path / "log", HEADER, KEY, durable=True)) as log:
            for number in numbers:
                log.append(entry(number))
    return tmp_path / "log"


def test_a_reopened_log_continues_its_chain(path):
    header, entries, head = read_chain(path, KEY.public_key())
    assert (header, entries, head.entries) == (HEADER, [entry(1), entry(2), entry(3)], 3)


def test_the_owner_can_write_while_a_reader_verifies(path, monkeypatch):
    monkeypatch.setattr(chain, "_ROWS_AT_A_TIME", 2)
    with closing(ChainLog(path, HEADER, KEY, durable=False)) as log:

        def write_meanwhile(_):
            if log.head.entries < 5:
                log.append(entry(log.head.entries + 1))

        entries = read_chain(path, KEY.public_key(), write_meanwhile)[1]
    assert entries == [entry(number) for number in range(1, 6)]


COLUMNS = [*(field.name for field in fields(Entry)), "hash", "signature"]


@pytest.mark.parametrize(
    "edit",
    [
        *(f"UPDATE entries SET {column} = {column} || '1' WHERE seq = 2" for column in COLUMNS),
        "DELETE FROM entries WHERE seq = 2",
        "UPDATE entries SET seq = 9 WHERE seq = 2",
    ],
)
def test_an_edit_breaks_the_chain_at_that_entry(path, edit):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(edit)
    with pytest.raises(BrokenChainError, match="entry 2"):
        read_chain(path, KEY.public_key())


def test_a_log_of_another_owner_or_run_is_refused(path):
    with pytest.raises(BrokenChainError, match="not signed"):
        read_chain(path, Ed25519PrivateKey.generate().public_key())
    with pytest.raises(BrokenChainError, match="belongs to run"):
        ChainLog(path, Header("a", "other", "digest", "{}", "{}"), KEY, durable=True)
