"""Whatever its cells hold, a table gives exactly the rows that were written, or is refused."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks import fuzz
from secure_fed import InputError
from secure_fed.data.read import stream
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.data_keys import Column, Data
from tests.data.tables import FORMATS, write
from tests.slow import slow_except

DATA = Data(
    kind="table", label="y", id="id", classes=["no", "yes"], columns={"age": Column(range=[0, 128])}
)
PIECES = [
    *"\",;|\t\n '\\=#é€\u2028\ufeff",
    '""',
    "\r\n",
    "7",
    "1,5",
    "NA",
    "age",
    "no",
    "<5",
    "a b",
]
NOTES = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
ROWS = st.lists(st.tuples(st.integers(0, 128), st.booleans(), NOTES), min_size=1, max_size=12)
ORDERS = st.permutations(["id", "age", "y", "note"])


def columns_of(rows, order):
    ages, ill, notes = zip(*rows, strict=True)
    columns = {"id": [f"r{n}" for n in range(len(rows))], "age": list(ages), "note": list(notes)}
    columns["y"] = [DATA.classes[each] for each in ill]
    return {name: columns[name] for name in order}


def is_read(path, rows):
    """False if it is refused. Any other rows than these fail the test."""
    try:
        (found,) = stream(path, DATA, "required", "train")
    except InputError:
        return False
    assert [name.strip() for name in found.names] == [f"r{n}" for n in range(len(rows))]
    ages = (64 * (found.x[:, 0] + 1)).tolist()
    assert list(zip(ages, found.y.tolist(), strict=True)) == [row[:2] for row in rows]
    return True


@pytest.mark.parametrize(
    "suffix", slow_except(FORMATS, *(each for each in FORMATS if each != "tsv"))
)
def test_a_table_that_a_library_wrote(tmp_path, suffix):
    outcomes = []

    @settings(max_examples=200 if suffix.endswith("sv") else 30)
    @given(ROWS, ORDERS)
    @example([(0, False, '",,'), (0, False, '",,'), (0, False, "")], ["id", "age", "y", "note"])
    def check(rows, order):
        path = write(tmp_path / f"a.{suffix}", columns_of(rows, order))
        outcomes.append(is_read(path, rows))
        if outcomes[-1] and suffix != "xlsx":  # where `=` begins a formula
            notes = next(TableFile(path).chunks(["note"]))["note"]
            assert [note.strip() for note in notes] == [row[2].strip() for row in rows]

    check()
    assert sum(outcomes) > 0.9 * len(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_that_was_written_with_no_quoting(tmp_path, separator):
    """Each line is a row, though a note's quotes may say otherwise."""
    outcomes = []

    @settings(max_examples=200)
    @given(ROWS, ORDERS)
    def check(rows, order):
        rows = [(age, ill, "".join(note.splitlines())) for age, ill, note in rows]
        rows.insert(0, (50, False, "fine"))  # with a cell too many in every row, it would be R's
        columns = columns_of(rows, order)
        lines = [columns, *zip(*columns.values(), strict=True)]
        text = "".join(separator.join(map(str, line)) + "\n" for line in lines)
        (tmp_path / "a.csv").write_text(text, encoding="utf-8")
        outcomes.append(is_read(tmp_path / "a.csv", rows))

    check()
    assert 0.2 * len(outcomes) < sum(outcomes) < len(outcomes)


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_a_short_fuzz_run_finds_no_other_exception(tmp_path, target):
    found = fuzz.run(target, tmp_path, 60)
    assert not found.faults
    assert found.accepted > 0
