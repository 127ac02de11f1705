"""What `init` makes of clinical columns, and that it puts no person in the study."""

import numpy as np
import pytest

from secure_fed import InputError
from secure_fed.data.read import read
from tests.data.tables import draft

N = 60


def every(step, code, values):
    return [code if n % step == 0 else value for n, value in enumerate(values)]


def drafted(tmp_path, make, name="x"):
    study, _, notes = draft(tmp_path, lambda rng, site, ill: {name: make(rng)})
    read(study["sites.a.path"], study.compiled.settings.data, "required")
    return study["data.columns"].get(name), notes


def weights(rng):
    return rng.uniform(50, 99, N).round(1)


@pytest.mark.parametrize("step", [7, 60])
@pytest.mark.parametrize("code", [-9999, -99, -9, -1, 999, 999.9, 8888, 99999, "not done"])
def test_a_missing_code_stays_out_of_the_range(tmp_path, code, step):
    column, notes = drafted(tmp_path, lambda rng: every(step, code, weights(rng)))
    assert (column["missing"], column["range"]) == ([str(code)], [50, 100])
    assert f"'{code}' is read as missing" in notes


@pytest.mark.parametrize(
    ("make", "missing"),
    [
        (lambda rng: every(5, 888, every(7, 999, weights(rng))), ["888", "999"]),
        (lambda rng: every(7, -999, rng.normal(0, 9, N).round()), ["-999"]),
        (lambda rng: every(7, 99, rng.integers(18, 81, N)), ["99"]),
        (lambda rng: every(7, 9, rng.integers(0, 2, N)), ["9"]),
        (lambda rng: every(7, 99, rng.integers(1, 5, N)), ["99"]),
        (lambda rng: every(7, 999, rng.integers(10, 5000, N)), ["999"]),
        (lambda rng: rng.integers(60, 100, N), []),
        (lambda rng: np.minimum(rng.integers(90, 104, N), 99), []),
        (lambda rng: rng.integers(-1, 2, N), []),
        (lambda rng: rng.choice([-1, 1], N), []),
        (lambda rng: rng.integers(-12, 9, N), []),
        (lambda rng: rng.integers(0, 10, N), []),
        (lambda rng: every(60, 999, rng.integers(100, 990, N)), []),
    ],
)
def test_a_code_is_told_from_a_value_that_looks_like_one(tmp_path, make, missing):
    assert drafted(tmp_path, make)[0]["missing"] == missing


@pytest.mark.parametrize("censored", ["<50", "> 99", "99+"])
@pytest.mark.parametrize("exact", [6, 30, 58])
def test_numbers_stay_numbers_however_many_are_censored(tmp_path, censored, exact):
    column, notes = drafted(
        tmp_path, lambda rng: [*weights(rng)[:exact], *[censored] * (N - exact)]
    )
    assert 30 <= column["range"][0] < column["range"][1] <= 110
    assert "is read as its limit" in notes


@pytest.mark.parametrize(
    "values",
    [
        ["0", "1+", "2+", "3+"],
        ["<65", ">=65"],
        ["40-60", "<40", ">60"],
        ["Asian", "Black", "White"],
    ],
)
def test_grades_bands_and_words_are_categories(tmp_path, values):
    assert drafted(tmp_path, lambda rng: rng.choice(values, N))[0]["categories"] == values


@pytest.mark.parametrize(
    ("spelling", "said"),
    [
        ("{}feb2020", "is read as dates"),
        ("{}JAN2020:09:30:00", "is read as dates"),
        ("202003{}", "is read as dates"),
        ("2/{}/20", "ambiguous"),
        ("{}JAN20", "ambiguous"),
        ("{}.5 mg", "have units"),
    ],
)
def test_init_says_what_it_made_of_a_column(tmp_path, spelling, said):
    column, notes = drafted(
        tmp_path,
        lambda rng: map(spelling.format, rng.integers(10, 32 - 3 * ("feb" in spelling), N)),
    )
    assert (said in notes, bool(column and column["dates"])) == (True, "dates" in said)


def made_up(number):
    return "Zo" + "".join("bakedimopu"[int(digit)] for digit in f"{number:03}")


PEOPLE = {
    "surname": lambda rng, site: [made_up(n % 4) for n in range(N)],
    "Attending physician": lambda rng, site: [made_up(n % 3) for n in range(N)],
    "own texts": lambda rng, site: [made_up(100 * site + n // 10) for n in range(N)],
    "shared texts": lambda rng, site: [made_up(n // 2) for n in range(N)],
    "common texts": lambda rng, site: rng.choice(["Smith", "Garcia", "Zobak", "Chen"], N),
    "contact": lambda rng, site: [f"{made_up(n % 5)}@example.org" for n in range(N)],
    "phone": lambda rng, site: rng.integers(10**5, 10**8, N),
    "ten digits": lambda rng, site: rng.integers(10**9, 10**10, N),
    "seven digits": lambda rng, site: rng.integers(10**6, 10**7, N),
    "padded": lambda rng, site: [f"{n:06}" for n in rng.integers(10**5, size=N)],
    "PatientNo": lambda rng, site: rng.integers(10**6, size=N),
}


@pytest.mark.parametrize("name", PEOPLE)
def test_no_person_is_in_the_study(tmp_path, name):
    study, text, notes = draft(tmp_path, lambda rng, site, _: {name: PEOPLE[name](rng, site)})
    assert list(study["data.columns"]) == ["pulse"]
    assert f"{name!r} is left out" in notes
    assert "Zo" not in text
    assert study["data.patient"] is None


def test_the_record_number_is_the_id_and_the_telephone_is_not(tmp_path):
    names = ("phone", "ten digits", "PatientNo")
    study, *_ = draft(tmp_path, lambda rng, site, _: {n: PEOPLE[n](rng, site) for n in names})
    assert study["data.id"] == "PatientNo"


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("patient_age", lambda rng: rng.integers(20, 90, N)),
        ("platelets", lambda rng: rng.integers(150_000, 450_000, N)),
        ("drug name", lambda rng: rng.choice(["Aspirin", "Heparin"], N)),
        ("phone", lambda rng: rng.choice(["yes", "no"], N)),
        ("arm_id", lambda rng: rng.integers(1, 4, N)),
        ("icd", lambda rng: rng.choice([f"{c}{n}.9" for c in "EIJ" for n in (11, 21, 45, 50)], N)),
    ],
)
def test_a_measurement_is_not_taken_for_a_person(tmp_path, name, make):
    assert drafted(tmp_path, make, name)[0]


def test_a_text_of_one_patient_is_not_listed_however_often_it_occurs(tmp_path):
    def columns(rng, site, _):
        ward = [
            "Zobak's flat" if site == 0 and n < 4 else "east" if n < 36 else "west"
            for n in range(N)
        ]
        return {"subject": [100 * site + n // 4 for n in range(N)], "ward": ward}

    study, text, notes = draft(tmp_path, columns)
    assert study["data.columns.ward.categories"] == ["east (or any other)", "west"]
    assert ("Zobak" in text, "fewer than 10 patients have are not listed" in notes) == (False, True)


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("patient", lambda site, n: f"P{site}{n:02}"),
        ("id", lambda site, n: n),
        ("x", lambda site, n: f"K-{n:03}"),
        ("x", lambda site, n: 20 * site + n),
        ("x", lambda site, n: 4_000_003 + 91_771 * (20 * site + n)),
    ],
)
def test_a_repeated_identifier_is_proposed_as_the_patient(tmp_path, name, spell):
    study, _, notes = draft(tmp_path, lambda _, s, __: {name: [spell(s, n // 3) for n in range(N)]})
    assert (study["data.patient"], study["sites.a.rows"]) == (name, 20)
    assert list(study["data.columns"]) == ["pulse"]
    assert "is taken as the patient" in notes


def test_the_user_may_name_the_patient(tmp_path):
    def columns(rng, site, _):
        return {"bed": every(30, "", rng.integers(1, 9, N)), "drug_id": rng.integers(30, size=N)}

    assert draft(tmp_path, columns)[0]["data.patient"] is None
    study, _, notes = draft(tmp_path, columns, patient="BED")
    assert (study["data.patient"], list(study["data.columns"])) == ("bed", ["pulse"])
    assert "'a.csv' has no patient in 2 of its rows" in notes
    for wrong in ("cot", "outcome"):
        with pytest.raises(InputError, match="give --patient"):
            draft(tmp_path, columns, patient=wrong)


@pytest.mark.parametrize("gap", ["", "NA", "-99", "unknown"])
@pytest.mark.parametrize("share", [0.1, 0.6])
def test_a_column_that_gives_the_label_away_is_caught_despite_gaps(tmp_path, gap, share):
    def columns(rng, site, ill):
        def with_gaps(values):
            return np.where(rng.random(N) < share, gap, values.astype(str))

        return {
            "subtype": with_gaps(ill * rng.integers(1, 3, N)),
            "score": with_gaps((ill + rng.random(N) * 0.9).round(2)),
            "dose": with_gaps(np.where(ill, weights(rng).astype(str), gap)),
            "honest": with_gaps((ill + rng.normal(9, 1, N)).round(2)),
        }

    assert list(draft(tmp_path, columns)[0]["data.columns"]) == ["pulse", "honest"]


def visits(rng):
    return (np.datetime64("2020-01-01") + rng.integers(700, size=N)).astype(str)


@pytest.mark.parametrize("step", [2, 30])
@pytest.mark.parametrize("code", ["9999-09-09", "1900-01-01", "0000-00-00", "99/99/9999", "-99"])
def test_a_missing_code_among_dates(tmp_path, code, step):
    column, notes = drafted(tmp_path, lambda rng: every(step, code, visits(rng)))
    assert (column["missing"], [day.year for day in column["dates"]]) == ([code], [2020, 2021])
    assert f"'{code}' is read as missing" in notes


def test_a_calendars_first_day_may_be_a_birthday(tmp_path):
    def births(rng):
        return every(30, "1960-01-01", np.datetime64("1940-01-01") + rng.integers(17_000, size=N))

    assert drafted(tmp_path, births)[0]["missing"] == []


def test_a_missing_code_among_words(tmp_path):
    column, _ = drafted(tmp_path, lambda rng: every(7, -99, rng.choice(["left", "right"], N)))
    assert (column["categories"], column["missing"]) == (["left", "right"], ["-99"])


def test_proper_names_under_a_neutral_header_are_pointed_out(tmp_path):
    _, notes = drafted(tmp_path, lambda rng: [made_up(n % 6) for n in range(N)])
    assert "remove it if they are people's" in notes
