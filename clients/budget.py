"""A site's durable privacy budget: a cap for each data set, and what each run has spent.

A run's whole (ε, δ) is charged when it is approved, and is never refunded. Runs add.
"""

import errno
import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from secure_fed.errors import InputError

FORMAT = 1
BUDGET_FILE = "budget.sqlite"
UNNAMED = "(unnamed)"

_TABLES = (
    "CREATE TABLE caps (dataset TEXT NOT NULL UNIQUE, epsilon REAL NOT NULL, delta REAL NOT NULL)",
    "CREATE TABLE charges (approval TEXT NOT NULL UNIQUE, dataset TEXT NOT NULL, "
    "epsilon REAL NOT NULL, delta REAL NOT NULL, study TEXT NOT NULL, folder TEXT NOT NULL, "
    "time TEXT NOT NULL)",
)


@dataclass(frozen=True)
class Charge:
    approval: str
    dataset: str
    epsilon: float  # infinite for a run without DP
    delta: float
    study: str
    folder: str
    time: str = ""


def total(values: list[float]) -> float:
    """In decimal, so that three runs at 0.1 fit a cap of 0.3."""
    return float(sum(Decimal(repr(value)) for value in values))


class Budget:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Takes the write lock first, so that two processes cannot both see the same room."""
        try:
            with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE")
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    raise InputError(f"{self._path} has format {version}; upgrade secure-fed")
                if version == 0:
                    for statement in (*_TABLES, f"PRAGMA user_version = {FORMAT}"):
                        db.execute(statement)
                yield db
        except sqlite3.OperationalError as error:
            raise OSError(errno.EIO, str(error), str(self._path)) from error
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self._path} is damaged ({error}); restore it from a backup"
            ) from None

    def caps(self) -> dict[str, tuple[float, float]]:
        with self._transaction() as db:
            return _caps(db)

    def charges(self) -> list[Charge]:
        with self._transaction() as db:
            return [Charge(*row) for row in db.execute("SELECT * FROM charges ORDER BY rowid")]

    def set_cap(self, dataset: str, epsilon: float, delta: float, *, may_raise: bool) -> None:
        if not 0 < epsilon < math.inf or not 0 < delta < 1:
            raise InputError(
                "a cap needs a finite --epsilon above 0, and a --delta between 0 and 1"
            )
        with self._transaction() as db:
            old = _caps(db).get(dataset, (math.inf, 1))
            if (epsilon > old[0] or delta > old[1]) and not may_raise:
                raise InputError(
                    f"{dataset} is capped at ε = {old[0]:g}, δ = {old[1]:g}; "
                    "add --force to raise that"
                )
            db.execute("INSERT OR REPLACE INTO caps VALUES (?, ?, ?)", (dataset, epsilon, delta))

    def check(self, charge: Charge) -> None:
        with self._transaction() as db:
            _fits(db, charge)

    def charge(self, charge: Charge) -> None:
        """Charging one approval again, as a restarted site does, changes nothing."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self._transaction() as db:
            if _fits(db, charge):
                db.execute(
                    "INSERT INTO charges VALUES (?,?,?,?,?,?,?)", (*astuple(charge)[:-1], now)
                )


def _caps(db: sqlite3.Connection) -> dict[str, tuple[float, float]]:
    return {name: (epsilon, delta) for name, epsilon, delta in db.execute("SELECT * FROM caps")}


def _fits(db: sqlite3.Connection, charge: Charge) -> bool:
    """Whether the charge is still to be made. Raises if it may not be."""
    caps, name = _caps(db), charge.dataset
    paid = db.execute(
        "SELECT dataset FROM charges WHERE approval = ?", (charge.approval,)
    ).fetchone()
    if paid:
        if paid[0] != name:
            raise InputError(
                f"this run was charged to the data set {paid[0]}; give the same --dataset"
            )
        return False
    if name not in caps:
        if caps:  # else a slip of the finger would get round every cap
            raise InputError(
                f"this site has caps, and none for the data set {name}; give --dataset one of "
                f"{', '.join(caps)}, or add it with `secure-fed budget`"
            )
        return True
    if charge.epsilon == math.inf:
        raise InputError(f"{name} has a cap, and this study has no DP; set privacy.epsilon")
    spent = db.execute("SELECT epsilon, delta FROM charges WHERE dataset = ?", (name,)).fetchall()
    for column, (symbol, asked) in enumerate((("ε", charge.epsilon), ("δ", charge.delta))):
        earlier, cap = [row[column] for row in spent], caps[name][column]
        if total([*earlier, asked]) > cap:
            raise InputError(
                f"this run needs {symbol} = {asked:g}, and {name} has spent {total(earlier):g} "
                f"of its cap of {cap:g}; ask for a smaller one, or raise the cap"
            )
    return True
