"""Damage cells, files and messages at random. Each must be read, or refused in the usual way.

`python -m benchmarks.fuzz [TRIALS [TARGET ...]]` prints every other exception. It is seeded.
"""

import io
import logging
import random
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import openpyxl
import pandas
import pydicom
import pyreadstat
import xlwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from PIL import Image

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data import cells, dates
from secure_fed.data.read import read
from secure_fed.protocols import wire
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.messages import COORDINATOR, Position, Receipt
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import normalise

CELLS = ["-12.5", "1,250", "1e308", "<5", "90+", "≥ 7", "-9999", "NA", "2020-12-25T09:30", "east"]
CELLS += ["27feb2020", "21JAN2020:09:30:00", "03/02/2020", "31.12.9999", "1 Jan 0001", "20200227"]
PIECES = [*"019.,-+/:eE <>\"'\n\r\t;=[]{}\0٣²½−İß\u0301\ufeff", "9" * 40, "e999", "inf", "1e-320"]
TABLE = {"age": [50, 61.5, None, 70], "ward": ["east", "west", "é", ""], "y": [0, 1, 0, 1]}
COLUMNS = {"age": {"range": [0, 99]}, "ward": {"categories": ["east", "west"]}}
OF_TABLES = Data(kind="table", label="y", classes=["0", "1"], columns=COLUMNS)
OF_IMAGES = Data(kind="images", classes=["0", "1"], image_size=16, window=[0, 99])
PIXELS = np.arange(64, dtype=np.uint16).reshape(8, 8)
STUDY = """rounds = 2
sites = { a.rows = 40, b.rows = 40, c = { rows = 40, path = "c.csv" } }
[data]
kind = "table"
label = "y"
classes = [0, "1"]
columns = { age.range = [0, 9.5], seen.dates = [2020-01-01, 2021-01-01] }
"""


def respelt(rng, text):
    for _ in range(rng.randrange(4)):
        place = rng.randint(0, len(text))
        text = text[:place] + rng.choice(["", *PIECES]) + text[place + rng.randrange(3) :]
    return text


def damaged(rng, stored):
    stored = bytearray(stored)
    for _ in range(rng.randrange(4)):
        place, size = rng.randrange(len(stored) + 1), rng.choice([1, 1, 2, 4])
        other = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size, b"9" * size])
        stored[place : place + size] = other if rng.random() < 0.9 else b""
    return bytes(stored)


def damaged_within(rng, stored):
    """One member of a zip file, whose checksum would otherwise catch the damage."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(stored)) as old, zipfile.ZipFile(out, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, damaged(rng, old.read(name)) if name == chosen else old.read(name))
    return out.getvalue()


def cell(rng, _):
    text = respelt(rng, rng.choice(CELLS))
    for parse in (
        cells.amount,
        cells.is_ambiguous,
        normalise,
        dates.readings,
        dates.has_short_year,
    ):
        parse(text)


def init(rng, folder):
    """Drafts from a column of like cells, some of them misspelt, and reads by the draft."""
    like, share = rng.sample(CELLS, rng.randint(1, 3)), rng.random() ** 3
    texts = [respelt(rng, t) if rng.random() < share else t for t in like * 9]
    sites = [folder / f"{name}.csv" for name in "abc"]
    for path in sites:
        columns = {"age": range(0, 7 * 30, 7), "x": rng.choices(texts, k=30), "y": [0, 1] * 15}
        pandas.DataFrame(columns).assign(age=lambda t: t.age % 11).to_csv(path, index=False)
    draft_study(sites, None, "y", folder / "study.toml", force=True)
    rows = read(sites[0], Study.load(folder / "study.toml").compiled.settings.data, "required")
    assert len(rows) == 30
    assert np.isfinite(rows.x).all()


def study(rng, folder):
    (folder / "study.toml").write_text(respelt(rng, STUDY), encoding="utf-8")
    Study.load(folder / "study.toml")


def message(rng, _):
    key = Ed25519PrivateKey.from_private_bytes(bytes(32))
    context = wire.RunContext(bytes(32), "run", {"a": key.public_key()})
    outgoing = wire.Outgoing(Receipt(bytes(32), bytes(32)), wire.Payload(b"upload"))
    packet = wire.Signer(context, "a", key).sign(Position(1, 0), COORDINATOR, outgoing)
    signed = wire.decode(packet.envelope)[0]
    signed = msgspec.structs.replace(signed, content=damaged(rng, signed.content))
    whole = bytes(wire.Packet(packet.payload, msgspec.msgpack.encode(signed)))
    wire.decode(wire.Packet.parse(damaged(rng, whole) if rng.random() < 0.5 else whole).envelope)


def write_workbook(path):
    book = openpyxl.Workbook()
    for row in [list(TABLE), *zip(*TABLE.values(), strict=True)]:
        book.active.append(row)
    book.save(path)


def write_old_workbook(path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("patients")
    for place, (name, values) in enumerate(TABLE.items()):
        for line, value in enumerate([name, *values]):
            sheet.write(line, place, value)
    book.save(path)


def write_dicom(path):
    file = pydicom.Dataset()
    file.SOPClassUID, file.RescaleIntercept = pydicom.uid.CTImageStorage, -5
    file.set_pixel_data(PIXELS, "MONOCHROME1", 12)
    file.save_as(path, enforce_file_format=True)


TABLES = {
    "csv": lambda path: pandas.DataFrame(TABLE).to_csv(path, index=False),
    "parquet": lambda path: pandas.DataFrame(TABLE).to_parquet(path),
    "xlsx": write_workbook,
    "xls": write_old_workbook,
    "sav": lambda path: pyreadstat.write_sav(pandas.DataFrame(TABLE), str(path)),
    "dta": lambda path: pyreadstat.write_dta(pandas.DataFrame(TABLE), str(path)),
    "xpt": lambda path: pyreadstat.write_xport(pandas.DataFrame(TABLE), str(path)),
}
IMAGES = {
    "npz": lambda path: np.savez(path, x=[PIXELS] * 2, y=[0, 1]),
    "dcm": write_dicom,
    "tif": Image.fromarray(PIXELS).save,
    "png": Image.fromarray(PIXELS).save,
    "jpg": Image.fromarray(np.uint8(PIXELS)).save,
}


def file(suffix, rng, folder):
    sound, path = folder / f".sound.{suffix}", folder / f"damaged.{suffix}"
    if not sound.exists():
        (TABLES | IMAGES)[suffix](sound)
    is_zip = suffix in ("xlsx", "npz") and rng.random() < 0.7
    path.write_bytes((damaged_within if is_zip else damaged)(rng, sound.read_bytes()))
    source = path if suffix in (*TABLES, "npz") else folder
    read(source, OF_TABLES if suffix in TABLES else OF_IMAGES, "optional")


TARGETS = {"cell": cell, "init": init, "study": study, "message": message}
TARGETS |= {suffix: partial(file, suffix) for suffix in TABLES | IMAGES}
_TIMES = {"cell": 50, "message": 10, "init": 0.1}  # as many trials as the others


@dataclass
class Outcome:
    accepted: int = 0
    refused: int = 0
    faults: Counter = field(default_factory=Counter)  # by the exception, and where it was raised


def run(target, folder, trials):
    found = Outcome()
    for trial in range(round(trials * _TIMES.get(target, 1))):
        try:
            with warnings.catch_warnings(action="ignore"):
                TARGETS[target](random.Random(f"{target} {trial}"), folder)
            found.accepted += 1
        except (InputError, ViolationError):
            found.refused += 1
        except Exception as error:
            at = traceback.extract_tb(error.__traceback__)[-1]
            found.faults[f"{error!r:.100} at {at.filename}:{at.lineno}"] += 1
    return found


def main(trials=3000, *targets):
    logging.disable()
    for target in targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            found = run(target, Path(folder), int(trials))
        print(f"{target}: {found.accepted:,} read, {found.refused:,} refused", flush=True)
        for fault, count in found.faults.items():
            print(f"  {count} × {fault}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
