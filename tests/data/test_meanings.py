"""From `init` to a site's rows: a real value is never missing, and a cell is what it shows."""

from collections import Counter

import numpy as np
import pytest

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.read import read
from secure_fed.data.tables import read_records
from tests.data.tables import write

N = 60


class Drafted:
    """Three sites whose column cycles through each one's values, and their drafted study."""

    def __init__(self, folder, *values, name="x", **options):
        self.folder, self.name = folder, name
        self.sites = [self.site(f"{'abc'[n]}.csv", values[n % len(values)], n) for n in range(3)]
        options = {"method": "glm", "force": True} | options
        self.notes = "\n".join(draft_study(self.sites, None, "y", folder / "s.toml", **options))
        self.data = Study.load(folder / "s.toml").compiled.plan.data
        self.column = self.data.columns.get(name)

    def site(self, file, values, seed=9):
        rng = np.random.default_rng(seed)
        table = {"pulse": rng.integers(50, 120, N), self.name: np.resize(values, N)}
        return write(self.folder / file, table | {"y": rng.integers(0, 2, N)})

    def cells(self, path=None):
        """Each row's category or number, or None where it is missing."""
        found = next(read_records(path or self.sites[0], self.data, "required")).columns[self.name]
        if self.column.categories:
            return [self.column.categories[code] if code >= 0 else None for code in found.codes]
        return [None if np.isnan(value) else value for value in found.values.tolist()]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("protein", ["-", "+", "++", "+++"]),
        ("er", ["-", "+"]),
        ("her2", ["-", "1+", "2+", "3+"]),
        ("dipstick", ["-", "+/-", "trace"]),
        ("smoker", ["-", "x"]),
        ("gstm1", ["null", "present"]),
        ("x", ["APAC", "EU", "NA"]),
        ("country", ["DE", "NA", "ZA"]),
        ("ion", ["Cl", "K", "Na"]),
        ("arm", ["AC", "FEC", "NA", "TAC"]),
    ],
)
def test_a_value_that_is_spelt_like_a_marker_is_a_value(tmp_path, name, values):
    study = Drafted(tmp_path, [*values, ""], name=name)
    assert study.column.categories == values
    assert study.cells()[: len(values) + 1] == [*values, None]
    assert "is read as a value" in study.notes


@pytest.mark.parametrize(
    ("values", "marker"),
    [
        (["female", "male"], "NA"),
        (["NO", "YES"], "NA"),
        (["I", "II", "III"], "NA"),
        (["left", "right"], "-"),
        (["-", "+"], "?"),
        (["EU", "NA"], "N/A"),
        (list(np.arange(11) / 2), "-"),
    ],
)
def test_a_marker_is_missing_and_is_written_in_the_study(tmp_path, values, marker):
    study = Drafted(tmp_path, [marker, *values])
    assert (study.column.missing, study.cells()[0]) == ([marker], None)
    assert None not in study.cells()[1 : len(values) + 1]
    assert f"{marker!r} is read as missing" in study.notes


DOSES = [0, 0, 0, *np.linspace(45, 60, 17).round(1)]


def test_zero_is_a_dose_and_no_cholesterol(tmp_path):
    assert Drafted(tmp_path, DOSES, name="rt_dose_gy").cells().count(0) == 9
    assert Drafted(tmp_path, DOSES, name="weight_loss").cells().count(0) == 9
    assert Drafted(tmp_path, DOSES, name="x").cells().count(0) == 9
    assert Drafted(tmp_path, DOSES, name="HDL cholesterol").cells().count(None) == 9


def test_small_negative_numbers_that_carry_on_a_scale_are_values(tmp_path):
    assert Drafted(tmp_path, range(-4, 16)).cells()[:5] == [-4, -3, -2, -1, 0]


@pytest.mark.parametrize(
    "spellings",
    [
        (["TRUE", "FALSE"], ["1", "0"], ["1.0", "0.0"]),
        (["Yes", "No"], ["Y", "N"], ["1", "0"]),
        (["WAHR", "FALSCH"], ["true", "false"], ["T", "F"]),
        (["M", "F"], ["male", "female"], ["Male", "Female"]),
        (["01", "02", "03"], ["1", "2", "3"], ["1", "2", "3"]),
    ],
)
def test_sites_may_spell_one_answer_in_their_own_ways(tmp_path, spellings):
    study = Drafted(tmp_path, *spellings)
    first, *others = map(study.cells, study.sites)
    assert others == [first, first]
    assert (len(set(first)), None in first) == (len(spellings[0]), False)


def test_a_site_that_init_never_saw_is_read_alike_or_refused(tmp_path):
    def unseen(values):
        return study.cells(study.site("new.csv", values))[: len(values)]

    study = Drafted(tmp_path, ["yes", "no"])
    assert unseen(["TRUE", "0", "NA", "-"]) == ["yes", "no", None, None]
    with pytest.raises(InputError, match=r"line 3, column 'x': '2' stands beside '1'"):
        unseen(["1", "2"])
    with pytest.raises(InputError, match=r"'former' is not one of.*data.columns.x.categories"):
        unseen(["yes", "former"])
    study = Drafted(tmp_path, [1, 0])
    assert unseen(["TRUE", "no"]) == [1, 0]
    study = Drafted(tmp_path, ["+", "++"])
    with pytest.raises(InputError, match="'-' is not one of"):
        unseen(["+", "-"])
    study = Drafted(tmp_path, np.arange(40, 100) + 0.5)
    with pytest.raises(InputError, match=r"line 3.*'-9999'.*data.columns.x.missing"):
        unseen([50, -9999])
    with pytest.raises(InputError, match="as if it were in other units"):
        read(study.site("new.csv", np.arange(40, 100) / 18), study.data, "required")


def test_a_catch_all_does_not_swallow_a_sites_own_spelling(tmp_path):
    study = Drafted(tmp_path, ["rare", *["left", "right"] * 30])
    assert study.column.categories == ["left (or any other)", "right"]
    with pytest.raises(InputError, match="over a third of its cells are none of"):
        study.cells(study.site("new.csv", ["L", "R"]))


@pytest.mark.parametrize(
    "codes", [["0389", "389", "4280"], ["03811", "3811", "V5861"], ["007", "07", "7"]]
)
@pytest.mark.parametrize("name", ["x", "diagnosis"])
def test_leading_zeros_are_part_of_a_code(tmp_path, codes, name):
    study = Drafted(tmp_path, [codes[0], *codes], name=name, method="statistics")
    assert Counter(study.cells()) == dict(zip(codes, [30, 15, 15], strict=True))


def test_zeros_that_a_spreadsheet_dropped_are_named(tmp_path):
    whole, bare = ["0389", "4280"], ["389", "4280"]
    with pytest.raises(InputError, match=r"a\.csv, column 'x' has '389'.*--leave-out"):
        Drafted(tmp_path, bare, whole, whole)
    assert Drafted(tmp_path, bare, whole, whole, leave_out=["X"]).column is None
    study = Drafted(tmp_path, whole)
    with pytest.raises(InputError, match="only in leading zeros"):
        study.cells(study.site("new.csv", bare))


def test_amounts_of_a_fixed_width_stay_numbers(tmp_path):
    assert Drafted(tmp_path, [f"{n:04}" for n in range(20, 80)], name="age").cells()[0] == 20
    assert Drafted(tmp_path, [f"{n:03}" for n in range(60, 120, 2)]).cells()[0] == 60


@pytest.mark.parametrize("unit", [1, 100])
def test_a_percentage_is_in_the_unit_of_the_other_sites(tmp_path, unit):
    plain = np.arange(30, 60) / unit
    study = Drafted(tmp_path, [f"{n}%" for n in range(30, 60)], plain, plain)
    assert study.cells() == study.cells(study.sites[1])
    assert study.column.range[1] <= 70 / unit


def test_a_percentage_at_an_unseen_site_is_not_taken_for_a_fraction(tmp_path):
    study = Drafted(tmp_path, np.arange(30, 60) / 100)
    with pytest.raises(InputError, match=r"data\.columns\.x\.fraction"):
        study.cells(study.site("new.csv", ["45%"]))


def test_durations_are_hours(tmp_path):
    study = Drafted(tmp_path, ["1 days 12:30:00", *(f"{n}:15:00" for n in range(10, 69))])
    assert study.cells()[:2] + study.cells()[-1:] == [36.5, 10.25, 68.25]


def predictors(folder, make, **options):
    sites = []
    for site in range(3):
        rng = np.random.default_rng(site)
        truth = rng.normal(12, 4, 200).round(1)
        table = {"pulse": rng.integers(50, 120, 200), **make(rng, truth)}
        sites.append(write(folder / f"{site}.csv", table))
    draft_study(sites, None, "y", folder / "s.toml", force=True, **options)
    return list(Study.load(folder / "s.toml")["data.columns"])


@pytest.mark.parametrize("options", [{"method": "glm"}, {"task": "regression"}])
def test_a_strong_predictor_stays_in_a_regression_and_a_copy_does_not(tmp_path, options):
    def make(rng, truth):
        return {"meter": (truth + rng.normal(0, 0.05, 200)).round(2), "mg": truth * 18, "y": truth}

    assert predictors(tmp_path, make, **options) == ["pulse", "meter"]


def test_a_logistic_regression_loses_only_a_column_with_no_finite_estimate(tmp_path):
    def make(rng, truth):
        ill = (truth > 12).astype(int)
        return {"test": ill ^ (np.arange(200) < 1), "drug": ill, "y": ill}

    assert predictors(tmp_path, make, method="glm") == ["pulse", "test"]
    assert predictors(tmp_path, make, method="statistics") == ["pulse", "test", "drug"]


COSTS = np.linspace(900, 9000, 30).round(1)
DAYS = np.arange(43_900, 43_930)


@pytest.mark.parametrize("method", ["glm", "fedavg"])
@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ([f"{cost:,}" for cost in COSTS], COSTS),
        ([f"${cost}" for cost in COSTS], COSTS),
        (DAYS, (np.datetime64("1899-12-30") + DAYS).astype(str)),
    ],
)
def test_one_files_own_form_is_refused_and_costs_no_column(tmp_path, odd, plain, method):
    with pytest.raises(InputError, match=r"a\.csv, column 'x' has cells such as.*--leave-out"):
        Drafted(tmp_path, odd, plain, plain, method=method)


def test_an_analysis_does_not_go_on_without_a_column_that_has_units(tmp_path):
    with pytest.raises(InputError, match=r"'x', its numbers have units.*--leave-out"):
        Drafted(tmp_path, [f"{cost} mg" for cost in COSTS])


def test_a_column_that_one_file_adds_is_left_out(tmp_path):
    study = Drafted(tmp_path, ["left", "right"])
    table = {"pulse": range(50, 110), "x": ["left", "right"] * 30, "y": [0, 0, 1] * 20}
    sites = [write(study.sites[0], table | {"remarks": ["seen", ""] * 30}), *study.sites[1:]]
    assert "'remarks' is left out" in " ".join(draft_study(sites, None, "y", tmp_path / "t.toml"))


def test_a_network_does_not_train_on_a_column_that_a_site_codes_otherwise(tmp_path):
    study = Drafted(tmp_path, ["left", "right"], method="fedavg")
    with pytest.raises(InputError, match=r"new\.csv: most of 'x' is none of the study's"):
        read(study.site("new.csv", ["L", "R"]), study.data, "required")
