import numpy as np
import pytest

from secure_fed import InputError
from secure_fed.data.read import read
from secure_fed.study.keys.data_keys import Column, Data

TABLE = Data(
    kind="table",
    label="outcome",
    classes=["no", "yes"],
    columns={
        "dose": Column(range=[0, 4], missing=["-9"]),
        "ward": Column(categories=["east", "2"]),
    },
)
IMAGES = Data(kind="images", classes=["0", "1"], image_size=16)
CLEAN = "dose,ward,outcome\n1.5,east,no\n,2,yes\n9,,yes\n"


def table(tmp_path, text, labels="required"):
    (tmp_path / "site.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(tmp_path / "site.csv", TABLE, labels)


def test_numbers_are_scaled_and_categories_are_one_hot(tmp_path):
    rows = table(tmp_path, CLEAN)
    assert rows.x.tolist() == [[-0.25, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert rows.y.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.upper(),
        "\ufeff" + CLEAN,
        "Export of May\n\n" + CLEAN,
        "Export of May,,\n" + CLEAN,
        "Ward export, May\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        ",outcome,note,ward,dose\n0,no,x,east,1.50\n1,yes,y,2.0,-9.0\n2,yes,z,N/A,9\n",
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, text):
    clean, saved = table(tmp_path, CLEAN), table(tmp_path, text)
    assert np.array_equal(saved.x, clean.x)
    assert np.array_equal(saved.y, clean.y)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("dose,ward,outcome\n", "empty below its header"),
        (CLEAN.replace("outcome", "outcom"), "no column 'outcome'.*if 'outcom' is meant"),
        (CLEAN.replace("ward", "Dose"), "2 columns named 'dose'"),
        (CLEAN + "1,east\n", "line 5 has 2 cells"),
        (CLEAN + "1,east,no,extra\n", "line 5 has 4 cells"),
        (CLEAN + "high,east,no\n", "line 5, column 'dose': 'high' is not a number"),
        (CLEAN + "inf,east,no\n", "'inf' is not a number"),
        (CLEAN + '"1,250",east,no\n', "decimal comma or a thousands"),
        (CLEAN + "1,east,maybe\n", "line 5, column 'outcome': 'maybe' is not one of"),
        (CLEAN.encode("utf-16"), "not UTF-8 text; name its encoding"),
    ],
)
def test_a_bad_table_is_named_with_its_line_and_column(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"site\.csv.*{message}"):
        table(tmp_path, text)


def test_an_unknown_category_is_counted_for_the_operator(tmp_path, caplog):
    table(tmp_path, CLEAN + "1,south,no\n1,south,no\n")
    assert "2 rows have a category of 'ward'" in caplog.text


def test_a_target_may_lack_some_or_all_labels(tmp_path):
    assert table(tmp_path, CLEAN + "1,east,\n", "optional").y.tolist() == [0, 1, 1, -1]
    assert table(tmp_path, "dose,ward\n1,east\n", "optional").y.tolist() == [-1]


def images(tmp_path, split="train", **arrays):
    np.savez(tmp_path / "site.npz", **arrays)
    return read(tmp_path / "site.npz", IMAGES, "required", split)


GREY = np.random.default_rng(0).integers(0, 256, (2, 9, 20), np.uint8)


@pytest.mark.parametrize(
    "x",
    [
        GREY[..., None],
        GREY[:, None],
        np.stack([GREY] * 3, -1),
        np.stack([GREY] * 3, 1),
        np.stack([GREY] * 3 + [np.full_like(GREY, 255)], -1),
        GREY.astype(np.int64),
        GREY / 255,
        GREY.astype(np.uint16) * 257,
    ],
)
def test_images_read_alike_in_any_layout_and_scale(tmp_path, x):
    expected = images(tmp_path, x=GREY, y=[0, 1]).x
    assert expected.shape == (2, 3, 16, 16)
    assert np.array_equal(images(tmp_path, x=x, y=[0.0, 1.0]).x, expected)


def test_a_two_part_file_gives_the_part_asked_for(tmp_path):
    parts = {"x_train": GREY, "y_train": [0, 1], "x_test": GREY[:1], "y_test": [1]}
    assert images(tmp_path, "train", **parts).y.tolist() == [0, 1]
    assert images(tmp_path, "test", **parts).y.tolist() == [1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"scans": GREY}, "save the images or other inputs as x"),
        ({"x": GREY}, "has no labels"),
        ({"x": GREY[:0], "y": []}, "is empty"),
        ({"x": GREY, "y": [0]}, "one label for each"),
        ({"x": GREY, "y": [0, 7]}, r"y\[1\] is '7'"),
        ({"x": GREY[:, 0], "y": [0, 1]}, "reshape"),
        ({"x": GREY * np.nan, "y": [0, 1]}, "not numbers"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "cannot be read"),
    ],
)
def test_a_bad_archive_is_explained(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        images(tmp_path, **arrays)
