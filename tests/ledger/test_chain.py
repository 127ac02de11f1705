import shutil
import sqlite3
from contextlib import closing
from dataclasses import fields

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.ledger.chain import BrokenChainError, ChainLog, read_chain
from secure_fed.ledger.entries import Entry, Header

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
    found = read_chain(path, KEY.public_key())
    assert (found.header, found.entries, found.head.entries) == (
        HEADER,
        [entry(1), entry(2), entry(3)],
        3,
    )


@pytest.mark.parametrize("reader_is_first", [False, True])
def test_a_reader_that_never_finishes_does_not_block_the_owner(path, reader_is_first):
    with closing(sqlite3.connect(path)) as reader:
        if reader_is_first:
            reader.execute("BEGIN").execute("SELECT * FROM entries").fetchone()
        with closing(ChainLog(path, HEADER, KEY, durable=True)) as log:
            if not reader_is_first:
                reader.execute("BEGIN").execute("SELECT * FROM entries").fetchone()
            log.append(entry(4))
            assert read_chain(path, KEY.public_key()).head == log.head


def test_a_copy_of_the_file_alone_is_whole_while_its_owner_runs(path, tmp_path):
    with closing(ChainLog(path, HEADER, KEY, durable=True)) as log:
        log.append(entry(4))
        copy = shutil.copy(path, tmp_path / "copy")
    assert read_chain(copy, KEY.public_key()).head == log.head


def test_reading_leaves_no_file_behind(path):
    read_chain(path, KEY.public_key())
    assert list(path.parent.iterdir()) == [path]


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
