"""Large tables are split and parsed in bulk, and must come out as they do cell by cell."""

import hashlib
import random
from collections import Counter

import numpy as np
import pytest

from secure_fed.app.drafting.profile import FileCensus
from secure_fed.data import cells
from secure_fed.data.formats import delimited, grid, packed, plain_lines
from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.plain_lines import split_lines
from secure_fed.data.rows import Rows
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import normalise

USUAL = ["1", "2.5", "", "x", "no", "é", "NA"]
ODD = [
    *('"a,b"', '"a ""b"""', '""', '"a"b', 'a"b', '"', '"open', '"two\nlines"', '"a" ', '"a;b"'),
    *(" 1", "  ", ' "a,b"', '" a"', "\t", "a\\", "\ufeffa", "\0", "\x0c", "\x85", "\u2028", "#"),
    *("eight888", "eight8889", "é" * 32, "long" * 17, 'a"b,c"d', '"a"b"'),
    *(",", ";", "\n", "\r", "\r\n", "\n\n", "\n,,\n", "\n ; ; \n"),
]
NUMBERS = ["1", "-0", "+.5", "5.", "1e3", "1E-2", " 7 ", "1,5", "0.1", "007", "12345678901234567.8"]
OTHERS = ["", ".", "nan", "inf", "-Infinity", "1e999", "1,2,3", "1 2", "0x1", "e5", "\x1c3", "5%"]
RARE = ["1_000", "１２", "٣", "−4", "1" * 401]


def outcome(path):
    try:
        chunks = TableFile(path).chunks(["c", "a"])
        return [(list(chunk.lines), list(chunk["a"]), list(chunk["c"])) for chunk in chunks]
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("fewest", [1, 100])
def test_lines_that_are_split_at_once_give_what_they_give_one_by_one(tmp_path, monkeypatch, fewest):
    monkeypatch.setattr(plain_lines, "_FEWEST_PACKED", fewest)
    monkeypatch.setattr(grid, "CELLS_AT_A_TIME", 12)
    monkeypatch.setattr(delimited, "_PIECE", 17)
    rng, path, kinds = random.Random(0), tmp_path / "a.csv", Counter()
    for _ in range(150):
        separator, ending = rng.choice(",,;\t"), rng.choice(["\n", "\r\n", "\r", ",\n"])
        rows = [list("abc"), *(rng.choices(USUAL, k=3) for _ in range(rng.randint(4, 13)))]
        for _ in range(rng.randint(0, 3)):
            rng.choice(rows[1:])[rng.randrange(3)] = rng.choice(ODD)
        text = rng.choice(["", "# A title\n\n"]) + ending.join(map(separator.join, rows))
        path.write_bytes((text + rng.choice(["", ending])).encode())
        monkeypatch.setattr(delimited, "_FEWEST_LINES", 10**9)
        expected = outcome(path)
        monkeypatch.setattr(delimited, "_FEWEST_LINES", 1)
        assert outcome(path) == expected, text
        kinds[type(expected)] += 1
    assert min(kinds[str], kinds[list]) > 15


@pytest.mark.parametrize(
    "lines",
    [
        ["1,x\n", "2,\n"],
        ['"1","x"\r\n', '"2",""\r\n'],
        ["1, x\n", " 2, "],
        ["1,x,,\n", "2,, ,\n"],
    ],
)
def test_the_usual_exports_are_split_at_once(lines):
    assert list(map(list, split_lines("".join(lines), 2, ",", 2, [0, 1]))) == [
        ["1", "2"],
        ["x", ""],
    ]


@pytest.mark.parametrize("tries", [2, 12])
@pytest.mark.parametrize("table", [0, 18])
def test_cells_with_the_same_hash_stay_apart(monkeypatch, tries, table):
    monkeypatch.setattr(packed, "_LARGEST_TABLE", table)
    monkeypatch.setattr(packed, "_TRIES", tries)
    rng = random.Random(0)
    texts = [f"{rng.randrange(3000):0{rng.choice([4, 8, 9, 20])}}" for _ in range(5000)]
    (column,) = split_lines("\n".join(texts), len(texts), ",", 1, [0])
    assert (list(column), list(column.distinct)) == (texts, list(dict.fromkeys(texts)))


def test_an_error_far_down_a_large_file_names_its_line(tmp_path):
    rows = [f"{n},{n % 7},x\n" for n in range(400_000)]
    rows[200_000:200_001] = ["\n", '1,2,"two\nlines"\n']
    (tmp_path / "a.csv").write_text("".join(["a,b,c\n", *rows, "1,2\n"]))
    assert "line 400004 has 2 cells" in outcome(tmp_path / "a.csv")


@pytest.mark.parametrize("texts", [NUMBERS + OTHERS, OTHERS * 20 + NUMBERS, []])
@pytest.mark.parametrize("more", [[], *([each] for each in RARE)])
def test_many_numbers_are_read_as_each_is_alone(texts, more):
    expected = np.array(list(map(cells.number, texts + more)), float)
    np.testing.assert_array_equal(cells.numbers(texts + more), expected)


@pytest.mark.parametrize(
    "cell", ["<5", "UNDER5", "over9", "5 or less", "90+", "4%", "1:00:00", "≥2"]
)
def test_an_amount_among_identifiers_is_not_overlooked(cell):
    assert cells.amount(cell)
    assert cells.may_have_amounts(["P-001", cell, "p_2.b"])
    assert not cells.may_have_amounts(["P-001", "p_2.b"])


def test_rows_that_are_left_out_take_their_cells_with_them():
    kept = CodedCells.of(list("abcab")).where(np.array([False, True, False, True, True]))
    assert (list(kept), kept.distinct, "c" in kept) == (list("bab"), ["b", "a"], False)


@pytest.mark.parametrize("fewest", [1, 15, 100])
def test_cells_and_their_labels_are_counted_across_chunks(tmp_path, monkeypatch, fewest):
    monkeypatch.setattr(delimited, "_FEWEST_LINES", 1)
    monkeypatch.setattr(plain_lines, "_FEWEST_PACKED", fewest)
    monkeypatch.setattr(grid, "CELLS_AT_A_TIME", 40)
    rng = random.Random(0)
    rows = [(str(rng.randrange(30)), rng.choice("xyz")) for _ in range(300)]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, [("a", "label"), *rows])))
    census = FileCensus("label")
    census.count(TableFile(tmp_path / "a.csv"), ["label", "a"], is_site=True)
    label, column = census.profile("label"), census.profile("a")
    assert list(column.present.items()) == list(Counter(cell for cell, _ in rows).items())
    texts, labels, counts = column.with_label(label)
    pairs = zip(texts, labels, strict=True)
    assert list(zip(pairs, counts, strict=True)) == list(Counter(rows).items())


@pytest.mark.parametrize("more", [[], [" a  B"], ["Ｎ"], ["ß"]])
def test_many_identifiers_are_normalised_as_each_is_alone(more):
    texts = ["P-01", "NA", "", "0", "007", "120", "1.50", "-0", ".", "1E3", "1" * 30, *more]
    assert cells.normalised(texts) == list(map(normalise, texts))


def test_kept_cells_are_not_read_again_unless_they_were_read_only_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "CELLS_AT_A_TIME", 900)
    (path := tmp_path / "a.csv").write_text("a,b\n" + "".join(f"x{n},1\n" for n in range(700)))
    file = TableFile(path)
    file.keep_cells()
    next(file.chunks(["a", "b"]))
    first = [(list(chunk.lines), list(chunk["a"])) for chunk in file.chunks(["a"])]
    path.write_text(path.read_text().replace(",1", ",2").replace("x", "z"))
    assert [(list(chunk.lines), list(chunk["a"])) for chunk in file.chunks(["a"])] == first
    assert (len(first), set(file.spellings(["b"]))) == (2, {"2"})


def test_a_digest_is_of_the_labels_as_python_writes_them():
    y = np.array([[1.5, 0], [np.nan, np.nan], [-0.0, 1], [1.5, 0], [0, 1], [-np.nan, np.nan]])
    rows = Rows(np.zeros((len(y), 0)), y)
    assert rows.digest() == hashlib.sha256(repr(((6, 0), y.tolist())).encode()).hexdigest()
