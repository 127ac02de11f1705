"""Medical images keep their contrast, and every layout gives the right labels."""

import io
import struct
import zipfile
import zlib

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data import dicom, pixels, resizing
from secure_fed.data.read import read, stream
from secure_fed.study.keys.data_keys import Data

RAMP = np.arange(256).reshape(16, 16)
CLASSES = ["healthy", "ill"]


def study_of(**keys):
    return Data(kind="images", classes=CLASSES, image_size=16, channels=1, **keys)


def tiff(path, raw, bits, *, white_is_zero=False, signed=False):
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: 1 - white_is_zero, 273: 8, 277: 1, 278: 16}
    tags |= {279: len(raw), 339: 1 + signed}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + len(raw))
    path.write_bytes(head + raw + struct.pack("<H", len(tags)) + entries + bytes(4))


def packed(values):
    return int("".join(f"{value:012b}" for value in values.flat), 2).to_bytes(384, "big")


def scan(path, values, bits=12, photometric="MONOCHROME2", syntax=None, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.PatientName = uid.CTImageStorage, "Zobak^Ana"
    file.set_pixel_data(values, photometric, bits)
    file.update(tags)
    if syntax == uid.RLELossless:
        file.compress(syntax)
    elif syntax:
        file.file_meta.TransferSyntaxUID = syntax
    file.save_as(path, enforce_file_format=True)


def group(**tags):
    made = pydicom.Dataset()
    made.update(tags)
    return [made]


def u2(values):
    return values.astype("<u2")


def i2(values):
    return values.astype("<i2")


TWELVE = np.rint(RAMP * 4095 / 255).astype(int)
CT, HOUNSFIELD = [1000, 1255], [-100, 155]
RESCALE = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
ENHANCED = group(PixelValueTransformationSequence=group(**RESCALE))
WAYS = {
    "packed.tif": (None, lambda p: tiff(p, packed(TWELVE), 12)),
    "white8.tif": (CT, lambda p: tiff(p, bytes((255 - RAMP).flat), 8, white_is_zero=True)),
    "white16.tif": (
        None,
        lambda p: tiff(p, u2(65535 - 257 * RAMP).data.tobytes(), 16, white_is_zero=True),
    ),
    "white-windowed.tif": (
        CT,
        lambda p: tiff(p, u2(64535 - RAMP).tobytes(), 16, white_is_zero=True),
    ),
    "signed.tif": (HOUNSFIELD, lambda p: tiff(p, i2(RAMP - 100).tobytes(), 16, signed=True)),
    "signed8.tif": (
        [-128, 127],
        lambda p: tiff(p, (RAMP - 128).astype("i1").tobytes(), 8, signed=True),
    ),
    "float.tif": (HOUNSFIELD, lambda p: Image.fromarray(np.float32(RAMP - 100)).save(p)),
    "big-endian.tif": (CT, lambda p: Image.fromarray((RAMP + 1000).astype(">u2")).save(p)),
    "deep.png": (CT, lambda p: Image.fromarray(u2(RAMP + 1000)).save(p)),
    "bytes.png": (CT, lambda p: Image.fromarray(np.uint8(RAMP)).save(p)),
    "IM0001": (None, lambda p: scan(p, u2(TWELVE))),
    "1.2.840.7": (CT, lambda p: scan(p, u2(RAMP + 1000), syntax=uid.RLELossless)),
    "deflated.dcm": (
        None,
        lambda p: scan(p, u2(TWELVE), syntax=uid.DeflatedExplicitVRLittleEndian),
    ),
    "signed.dcm": (HOUNSFIELD, lambda p: scan(p, i2(RAMP - 100))),
    "rescaled.dcm": (HOUNSFIELD, lambda p: scan(p, u2(2 * (RAMP + 924)), **RESCALE)),
    "enhanced.dcm": (
        HOUNSFIELD,
        lambda p: scan(p, u2(2 * (RAMP + 924)), SharedFunctionalGroupsSequence=ENHANCED),
    ),
    "negative.dcm": (None, lambda p: scan(p, u2(4095 - TWELVE), photometric="MONOCHROME1")),
    "negative8.dcm": (CT, lambda p: scan(p, np.uint8(255 - RAMP), 8, "MONOCHROME1")),
    "negative-windowed.dcm": (CT, lambda p: scan(p, u2(3095 - RAMP), 12, "MONOCHROME1")),
    "negative-rescaled.dcm": (
        HOUNSFIELD,
        lambda p: scan(p, u2(2 * (1179 - RAMP)), 12, "MONOCHROME1", **RESCALE),
    ),
    "colour.DCM": (None, lambda p: scan(p, np.uint8(np.dstack([RAMP] * 3)), 8, "RGB")),
}


@pytest.mark.parametrize("name", WAYS)
def test_one_picture_reads_alike_however_a_scanner_stores_it(tmp_path, name):
    window, write = WAYS[name]
    write(tmp_path / name)
    data = study_of(window=window).model_copy(update={"channels": 3})
    assert read(tmp_path, data, "ignored").x[0].tolist() == [RAMP.tolist()] * 3


@pytest.mark.parametrize("name", ["signed.tif", "float.tif", "signed.dcm", "rescaled.dcm"])
def test_pixels_of_no_set_scale_need_a_window(tmp_path, name):
    WAYS[name][1](tmp_path / name)
    with pytest.raises(InputError, match=rf"{name} has signed.*set data\.window"):
        read(tmp_path, study_of(), "ignored")


def test_lost_contrast_is_warned_of(tmp_path, caplog):
    WAYS["deep.png"][1](tmp_path / "1.png")
    for window, warns in [(CT, False), (HOUNSFIELD, True)]:
        caplog.clear()
        read(tmp_path, study_of(window=window), "ignored")
        assert ("almost no contrast" in caplog.text) == warns


def png(path, width, height, depth, colour, raw):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(raw)) + chunk(b"IEND", b"")
    )


def cut_short(path):
    scan(path, u2(TWELVE))
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("1.dcm", lambda p: scan(p, u2(np.stack([RAMP] * 2))), "has several frames"),
        ("1.dcm", lambda p: scan(p, u2(RAMP), Rows=60_000, Columns=60_000), "has over 64,000,000"),
        ("1.dcm", lambda p: p.write_bytes(b"Zobak" * 99), "is damaged"),
        ("1.dcm", cut_short, "is damaged"),
        ("1.png", lambda p: png(p, 60_000_000, 1, 1, 0, bytes(9)), "has over .* or a side over"),
        ("1.png", lambda p: png(p, 1, 1, 16, 2, b"\0" + b"\4\0" * 3), "has 12-bit data"),
    ],
)
def test_a_bad_image_is_refused_with_no_tag(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} {message}") as caught:
        read(tmp_path, study_of(), "ignored")
    assert "Zobak" not in str(caught.value)


def test_a_deflated_dicom_file_is_measured_first(tmp_path, monkeypatch):
    WAYS["deflated.dcm"][1](tmp_path / "1.dcm")
    monkeypatch.setattr(dicom, "_MOST_BYTES", 500)
    with pytest.raises(InputError, match="unpacks to over"):
        read(tmp_path, study_of(), "ignored")


def slices(folder, layout, write=None, count=12):
    """A CT slice for each number; the odd ones have a lesion of 40 units. Returns their paths."""
    paths = []
    for n in range(count):
        values = np.random.default_rng(n).integers(1030, 1050, (16, 16))
        values[4:12, 4:12] += 40 * (n % 2)
        names = {"label": CLASSES[n % 2], "n": n, "who": f"{folder.name}-P{n // 3:03}"}
        paths.append(layout.format(**names))
        (folder / paths[-1]).parent.mkdir(parents=True, exist_ok=True)
        (write or (lambda p, v: Image.fromarray(u2(v)).save(p)))(folder / paths[-1], values)
    return paths


def drafted(folder, name="{}", target="t", label=None, **options):
    sites, out = [folder / name.format(site) for site in "abc"], folder / "study.toml"
    notes = draft_study(sites, target and folder / target, label, out, force=True, **options)
    study = Study.load(out)
    return study, read(sites[0], study.compiled.settings.data, "required"), "\n".join(notes)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [("tif", None), ("dcm", lambda path, values: scan(path, u2(values), RescaleIntercept=-1024))],
)
def test_init_drafts_a_window_in_which_the_lesion_survives(tmp_path, suffix, write):
    for site in "abct":
        slices(tmp_path / site, "{label}/{n}." + suffix, write)
    study, rows, notes = drafted(tmp_path)
    centres = rows.x[:, 0, 4:12, 4:12].mean((1, 2))
    assert centres[rows.y == 1].min() > centres[rows.y == 0].max() + 100
    assert "data.window" in notes
    assert any("unreviewed" in warning for warning in study.compiled.plan.warnings())
    assert "Zobak" not in (tmp_path / "study.toml").read_text()


def test_train_and_test_folders_are_parts_and_not_classes(tmp_path):
    for site in "abct":
        slices(tmp_path / site, "Train/{label}/{n}.png")
        slices(tmp_path / site, "test/{label}/{n}.png", count=4)
    study, rows, notes = drafted(tmp_path)
    assert (study["data.classes"], rows.y.tolist()) == (CLASSES, [0] * 6 + [1] * 6)
    assert (study["evaluation.path"], "and not test/" in notes) == (tmp_path / "t", True)
    assert read(tmp_path / "t", study.compiled.settings.data, "required", "test").y.tolist() == [
        0,
        0,
        1,
        1,
    ]
    slices(tmp_path / "a", "extra/{n}.png", count=1)
    with pytest.raises(InputError, match="other images beside them"):
        read(tmp_path / "a", study_of(), "required")


def test_a_class_may_be_called_train(tmp_path):
    for name in ("train", "bus"):
        slices(tmp_path, name + "/{n}.png", count=1)
    data = Data(kind="images", classes=["train", "bus"], window=CT)
    assert read(tmp_path, data, "required").y.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("layout", "level"),
    [
        ("{label}/{who}/{n}.png", "2"),
        ("{who}/{label}/{n}.png", "1"),
        ("train/{label}/{who}/{n}.png", "2"),
        ("{label}/scans/{n}.png", None),
    ],
)
def test_init_finds_the_patients_folders(tmp_path, layout, level):
    for site in "abct":
        slices(tmp_path / site, layout, count=30)
    study, rows, _ = drafted(tmp_path)
    assert (study["data.patient"], study["data.classes"]) == (level, CLASSES)
    assert (study["sites.a.rows"], study["evaluation.holdout"]) == (10 if level else 30, 0)
    assert not level or len(np.unique(rows.patients)) == 10
    with pytest.raises(InputError, match="is in no patient's folder at level 3"):
        drafted(tmp_path, patient="3")


def test_patients_folders_do_not_become_classes(tmp_path):
    for site in "abct":
        slices(tmp_path / site, "{who}/{n}.png")
    with pytest.raises(InputError, match="may be people and not classes"):
        drafted(tmp_path)


@pytest.mark.parametrize("target", ["t", "t/list.csv"])
def test_a_table_of_paths_gives_labels_and_patients(tmp_path, target):
    for site in "abct":
        paths = [path.replace("/", "\\") for path in slices(tmp_path / site, "scans/{n}.png")]
        lines = [f"{site}{n // 3};{CLASSES[n % 2]};{path}" for n, path in enumerate(paths)]
        (tmp_path / site / "list.csv").write_text("\n".join(["patient;finding;file", *lines]))
    study, rows, _ = drafted(tmp_path, "{}/list.csv", target)
    assert [study[f"data.{key}"] for key in ("kind", "image", "label", "patient")] == [
        "images",
        "file",
        "finding",
        "patient",
    ]
    assert (rows.y.tolist(), len(np.unique(rows.patients))) == ([0, 1] * 6, 4)
    assert rows.x[1::2, 0, 8, 8].min() > rows.x[::2, 0, 8, 8].max()
    data, table = study.compiled.settings.data, tmp_path / "a/list.csv"
    assert next(stream(table, data, "ignored", "test")).names[1] == "scans/1.png"
    (tmp_path / "a/scans/2.png").unlink()
    with pytest.raises(InputError, match=r"line 4, column 'file': .*2\.png' is no file"):
        read(table, data, "required")


def test_medmnists_names_and_a_window_for_arrays(tmp_path):
    x, y = np.stack([RAMP] * 12), np.arange(12)[:, None] % 2
    for site in "abct":
        parts = {"train_images": np.asfortranarray(i2(x - 100)), "train_labels": y}
        np.savez(tmp_path / site, **parts, test_images=np.uint8(x[:2]), test_labels=y[:2])
    study, rows, _ = drafted(tmp_path, "{}.npz", "t.npz")
    assert (study["data.window"], rows.y.tolist()) == ([-100, 200], [0, 1] * 6)
    assert study["evaluation.path"] == tmp_path / "t.npz"
    data = study.compiled.settings.data.model_copy(update={"window": HOUNSFIELD})
    for split, count in (("train", 12), ("test", 2)):
        found = read(tmp_path / "a.npz", data, "required", split, private=True).x
        assert np.array_equal(found[:, 0], np.uint8(x[:count]))


@pytest.mark.parametrize(
    ("shape", "stored", "message"),
    [
        ((20, 100_000, 100_000, 3), 100, "less than its header says"),
        ((2, 1, 100_000), 200_000, "a side over"),
        ((10**6, 1, 1), 10**6, "nearly all blank"),
    ],
)
def test_a_small_archive_that_expands_is_refused(tmp_path, shape, stored, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(stored))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npz", study_of(), "ignored")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_large_image_that_is_taken_in_parts_reads_the_same(tmp_path, monkeypatch, channels):
    stored = np.random.default_rng(0).integers(256, size=(301, 203, 4), dtype=np.uint8)
    Image.fromarray(stored).save(tmp_path / "1.png")
    data = study_of().model_copy(update={"channels": channels})
    whole = read(tmp_path, data, "ignored").x
    monkeypatch.setattr(pixels, "PIXELS_AT_A_TIME", 5000)
    monkeypatch.setattr(resizing, "_LARGE", 5000)
    assert np.array_equal(read(tmp_path, data, "ignored").x, whole)


@pytest.mark.parametrize(("classes", "places"), [(["1", "01"], [1, 0]), (["0", "1"], [1, 1])])
def test_classes_that_differ_in_leading_zeros(tmp_path, classes, places):
    data, names = Data(kind="images", classes=classes, window=CT), ["01", "1"]
    for name in names:
        slices(tmp_path / "a", name + "/{n}.png", count=1)
    np.savez(tmp_path / "a.npz", x=np.uint8([RAMP] * 2), y=names)
    for name in ("a", "a.npz"):
        assert read(tmp_path / name, data, "required").y.tolist() == places
