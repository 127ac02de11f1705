"""Texts that are packed in an array must give just what the same strings give."""

import random
from collections import Counter

import numpy as np
import pytest

from secure_fed.app.drafting import file_cells
from secure_fed.app.drafting.spellings import is_padded, padded_among
from secure_fed.data import cells
from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.decimals import plain_decimals
from secure_fed.data.formats.packed import PackedTexts, among, concatenated
from secure_fed.study.keys.spelling import normalise

ODD = [
    *(
        "",
        ".",
        "-",
        "-0",
        "-0.0",
        "-.5",
        "5.",
        "1,5",
        "+4",
        " 7",
        "7 ",
        "1e-3",
        "1-2",
        "--1",
        "1_0",
    ),
    *(
        "nan",
        "inf",
        "NA",
        "<5",
        "≤5",
        "１２",
        "−4",
        "1.2.3",
        "007",
        " 01",
        "\xa001",
        "0.5",
        "missing",
    ),
    *("9007199254740993", "4503599627370497.5", "18446744073709551617", "0." + "0" * 21 + "1"),
    *("." + "0" * 22 + "1", "1" * 24, "0" * 24 + "5", "missing value"),
]


def pack(texts):
    found = concatenated([PackedTexts(np.empty(0, "S8")), texts])
    assert isinstance(found, PackedTexts)
    return found


def assert_same_bits(values, texts):
    expected = np.array(list(map(cells.number, texts)), float)
    assert list(map(float.hex, values)) == list(map(float.hex, expected))


def test_floats_with_all_their_digits_are_parsed_from_bytes_to_the_last_bit():
    rng = np.random.default_rng(0)
    values = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-3, 9, 20_000)
    texts = [*map(repr, values.tolist()), *(f"{value:.8f}".replace(".", ",") for value in values)]
    assert_same_bits(plain_decimals(pack(texts)), texts)


def test_any_packed_cell_has_the_number_that_it_has_alone():
    rng, odd = random.Random(0), list(filter(str.isprintable, ODD))
    texts = odd + [
        "".join(rng.choices("0123456789" * 3 + ".,-+e ", k=rng.randrange(28))) for _ in range(9000)
    ]
    assert_same_bits(cells.numbers(pack(texts)), texts)


def test_markers_and_leading_zeros_are_found_among_packed_cells():
    texts = PackedTexts(np.array(list(map(str.encode, ODD)), "S32"))
    assert list(texts) == ODD
    assert among(texts, cells.MISSING).tolist() == [text in cells.MISSING for text in ODD]
    assert ("missing value" in texts, "missing values" in texts) == (True, False)
    assert padded_among(texts) == list(filter(is_padded, ODD))


@pytest.mark.parametrize("more", ["Q", "", "120", "0120", "1.50", "1e3", "1" * 30, "É", "A  b"])
def test_packed_identifiers_are_normalised_as_each_is_alone(more):
    texts = ["P-001", "ab_2.C", more]
    assert list(cells.normalised(pack(texts))) == list(map(normalise, texts))


@pytest.mark.parametrize("odd", ["é", "two\nlines", "a\0", "long" * 17])
def test_a_column_is_counted_in_order_whichever_of_its_chunks_are_packed(monkeypatch, odd):
    monkeypatch.setattr(file_cells, "_LEAST_MERGED", 30)
    rng, counted = random.Random(0), file_cells.FileCells({})
    chunks = [[str(rng.randrange(90)) for _ in range(20)] for _ in range(30)]
    chunks[20].append(odd)
    for place, chunk in enumerate(chunks):
        counted.add(CodedCells.of(pack(chunk) if place % 2 else chunk))
    expected = Counter(text for chunk in chunks for text in chunk)
    assert list(counted.cells.pairs()) == list(expected.items())
