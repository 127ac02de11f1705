"""Write one table in any format, and draft a study from made-up columns."""

import csv

import numpy as np
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pyreadstat
import xlwt

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study

STATISTICS = {
    "sav": pyreadstat.write_sav,
    "dta": pyreadstat.write_dta,
    "xpt": pyreadstat.write_xport,
}
FORMATS = ("csv", "tsv", "xlsx", "xls", "parquet", *STATISTICS)


def write(path, columns, **options):
    """`columns` maps names to values, with None for a gap. The suffix picks the format."""
    suffix, rows = path.suffix[1:], [list(columns), *zip(*columns.values(), strict=True)]
    if suffix in STATISTICS:
        STATISTICS[suffix](pandas.DataFrame(columns), str(path), **options)
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path, **options)
    elif suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif suffix == "xls":
        book = xlwt.Workbook()
        sheet = book.add_sheet("patients")
        for line, row in enumerate(rows):
            for place, value in enumerate(row):
                sheet.write(line, place, value)
        book.save(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t" if suffix == "tsv" else ",").writerows(rows)
    return path


def draft(folder, more, rows=60, **options):
    """`more(rng, site, ill)` gives a site's further columns. Returns the study, text and notes."""
    sites = []
    for site in range(3):
        rng = np.random.default_rng(site)
        ill = rng.random(rows) < 0.5
        columns = {"pulse": rng.integers(50, 120, rows), **more(rng, site, ill)}
        columns["outcome"] = np.where(ill, "yes", "no")
        sites.append(write(folder / f"{'abc'[site]}.csv", columns))
    notes = draft_study(sites, None, "outcome", folder / "study.toml", force=True, **options)
    text = (folder / "study.toml").read_text()
    return Study.load(folder / "study.toml"), text, "\n".join(notes)
