"""A drafted study singles out no patient, and no sum of it is one or two sites' own."""

import numpy as np
import pytest

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.read import read
from secure_fed.study.keys.data_keys import Column
from tests.data.tables import draft, write

N = 60
HOSPITALS = ["north", "south", "east"]


def with_strays(rng, usual, values, share):
    return np.where(rng.random(N) < share, rng.choice(values, N), usual)


def inputs_of_few_sites(study, **columns):
    """The model's inputs that under three sites add to, so that their sums are those sites'."""
    data = study.compiled.settings.data
    data = data.model_copy(update={"columns": data.columns | columns})
    used = [(read(study[f"sites.{s}.path"], data, "required").x != 0).any(0) for s in "abc"]
    return int((sum(own.astype(int) for own in used) < 3).sum())


def test_a_hospitals_name_no_longer_splits_the_sums(tmp_path):
    study, text, _ = draft(tmp_path, lambda _, site, __: {"centre": [HOSPITALS[site]] * N})
    assert inputs_of_few_sites(study, centre=Column(categories=HOSPITALS)) == 3  # the control
    assert inputs_of_few_sites(study) == 0
    assert "north" not in text


OF_THE_SITE = {
    "name": lambda rng, site: [HOSPITALS[site]] * N,
    "name with transfers": lambda rng, site: with_strays(rng, HOSPITALS[site], HOSPITALS, 0.15),
    "region": lambda rng, site: ["coast" if site else "inland"] * N,
    "code": lambda rng, site: [site + 1] * N,
    "flag": lambda rng, site: [int(site == 1)] * N,
    "flag with slips": lambda rng, site: with_strays(rng, int(site == 1), [0, 1], 0.05),
    "beds": lambda rng, site: [[120.5, 480.5, 950.5][site]] * N,
    "beds with slips": lambda rng, site: with_strays(rng, 100.5 + site, [7.5, 900.5, 350.5], 0.02),
    "altitude": lambda rng, site: (300 * site + rng.normal(50, 5, N)).round(1),
    "exported": lambda rng, site: [f"202{site}-03-14"] * N,
    "one site's number": lambda rng, site: rng.normal(9, 1, N).round(1) if site else [""] * N,
    "two sites' words": lambda rng, site: rng.choice(["left", "right"], N) if site else [""] * N,
    "two sites' dose": lambda rng, site: rng.uniform(0, 9, N).round(1) * bool(site),
    "two sites' flag": lambda rng, site: rng.integers(0, 2, N) * bool(site),
    "rare flag": lambda rng, site: [int(n < 2) for n in range(N)],
    "rare answer": lambda rng, site: ["yes" if n < 3 else "no" for n in range(N)],
    "rare number": lambda rng, site: [f"{n + site}.5" if n < 3 else "" for n in range(N)],
}


@pytest.mark.parametrize("kind", OF_THE_SITE)
def test_a_column_of_few_sites_or_few_patients_is_left_out(tmp_path, kind):
    study, _, notes = draft(tmp_path, lambda rng, site, _: {"x": OF_THE_SITE[kind](rng, site)})
    assert list(study["data.columns"]) == ["pulse"]
    assert "'x' is left out: " in notes


@pytest.mark.parametrize("shares", [(0.1, 0.5, 0.9), (0.1, 0.1, 0.9), (0.08, 0.08, 0.08)])
def test_a_treatment_that_sites_favour_differently_stays(tmp_path, shares):
    def columns(rng, site, _):
        treated = np.arange(N) < shares[site] * N
        return {"flag": treated.astype(int), "arm": np.where(treated, "drug", "placebo")}

    study = draft(tmp_path, columns)[0]
    assert study["data.columns.flag.range"] == [0, 1]
    assert study["data.columns.arm.categories"] == ["drug", "placebo"]


def test_one_patients_code_is_merged_and_its_row_is_still_read(tmp_path):
    def columns(rng, site, _):
        return {"transplants": [4 if (site, n) == (1, 5) else n % 2 for n in range(N)]}

    study, _, notes = draft(tmp_path, columns)
    assert study["data.columns.transplants.categories"] == ["0", "1 (or any other)"]
    assert "fewer than 10 patients" in notes
    rows = read(study["sites.b.path"], study.compiled.settings.data, "required")
    assert rows.x[:, 1:].sum(0).tolist() == [30, 30]
    assert rows.tally.columns["transplants"].merged == 1


def test_rare_categories_and_a_sites_own_share_one_catch_all(tmp_path):
    def columns(rng, site, _):
        own = ["Fabry"] * 3 + ["Pompe"] * 2 + ["local code"] * 15 * (site == 0)
        return {"cause": [*own, *rng.choice(["ischaemic", "valvular"], N - len(own))]}

    study, text, _ = draft(tmp_path, columns)
    assert study["data.columns.cause.categories"] == ["ischaemic", "valvular", "(any other)"]
    assert not any(word in text for word in ("Fabry", "Pompe", "local code"))
    assert inputs_of_few_sites(study) == 0
    assert read(study["sites.a.path"], study.compiled.settings.data, "required").x[:, 2].sum() == 20


def drafted_from(folder, tables, **options):
    sites = [write(folder / f"site{n}.csv", table) for n, table in enumerate(tables)]
    notes = draft_study(sites, None, "y", folder / "study.toml", force=True, **options)
    return Study.load(folder / "study.toml"), "\n".join(notes)


def labelled(labels, site=0):
    return {"age": np.random.default_rng(site).integers(30, 90, len(labels)), "y": labels}


@pytest.mark.parametrize(("method", "kept"), [("fedavg", ["age", "crp"]), ("glm", ["age"])])
def test_the_gaps_of_a_column_that_one_site_lacks_are_no_cell(tmp_path, method, kept):
    tables = [labelled([0, 1] * 30, site) for site in range(4)]
    for site, table in enumerate(tables):
        table["side"] = ["left", "left", "right"] * 20 if site else [""] * N
        table["crp"] = np.random.default_rng(site).uniform(1, 9, N).round(1) if site else [""] * N
    study, notes = drafted_from(tmp_path, tables, method=method)
    assert list(study["data.columns"]) == kept
    assert "'side' is left out: one or two sites lack it" in notes


def test_a_rare_class_is_refused_by_name_or_merged(tmp_path):
    common = ["flu", "cold"] * 25
    with pytest.raises(InputError, match=r"fewer than 10 patients have 'rabies'.*--min-cell"):
        drafted_from(tmp_path, [labelled([*common, "rabies"], site) for site in range(3)])
    study, _ = drafted_from(tmp_path, [labelled([*common, "rabies"])] * 3, min_cell=3)
    assert (study["privacy.min_cell"], len(study["data.classes"])) == (3, 3)
    tables = [labelled([*common, "rabies", "rabies", "mumps", "mumps"], site) for site in range(3)]
    study, _ = drafted_from(tmp_path, tables)
    assert study["data.classes"] == ["cold", "flu", "(any other)"]
    assert (
        read(study["sites.site0.path"], study.compiled.settings.data, "required").y == 2
    ).sum() == 4


def test_a_label_that_is_the_site_is_refused(tmp_path):
    with pytest.raises(InputError, match="the same within each site"):
        drafted_from(tmp_path, [labelled([name] * N) for name in HOSPITALS])


@pytest.mark.parametrize("visits", [1, 15])
def test_no_range_follows_one_patients_extreme_value(tmp_path, visits):
    def study_with(extreme):
        tables = []
        for site in range(3):
            rng, count = np.random.default_rng(site), 90
            crp, stay, day = rng.gamma(3, 9, (3, count)).round(1)
            for column in (crp, stay, day) if site == 0 else ():
                column[:visits] = extreme + np.arange(visits)
            seen = (np.datetime64("2020-01-01") + day.astype(int)).astype(str)
            who = [f"P{site}{max(n, visits - 1):03}" for n in range(count)]
            tables.append({"patient": who, "crp": crp, "seen": seen, "y": stay})
        data = drafted_from(tmp_path, tables, task="regression")[0].compiled.settings.data
        assert data.columns["crp"].range[1] < 150
        return data.columns, data.label_range

    assert study_with(640.5) == study_with(4210.5)


def test_the_last_time_bin_does_not_follow_the_longest_follow_up(tmp_path):
    def bins_with(longest):
        tables = [labelled([0, 1] * 30, site) for site in range(3)]
        for site, table in enumerate(tables):
            table["months"] = np.random.default_rng(site).uniform(1, 60, N).round(1)
        tables[0]["months"][0] = longest
        return drafted_from(tmp_path, tables, time="months")[0]["data.time_bins"]

    assert bins_with(310) == bins_with(2200)
    assert 60 <= bins_with(310)[-1] <= 100


def test_tiny_example_files_stay_usable(tmp_path):
    tables = [labelled([0, 1, 1, 0], site) | {"sex": list("ffmm")} for site in range(3)]
    study, notes = drafted_from(tmp_path, tables)
    assert list(study["data.columns"]) == ["age", "sex"]
    assert ("taken as examples" in notes, study["privacy.min_cell"]) == (True, 10)


@pytest.mark.parametrize("method", ["fedsgd", "centroids", "fedavg"])
def test_a_draft_for_a_method_mentions_epsilon_and_does_not_state_it(tmp_path, method):
    study, text, _ = draft(tmp_path, lambda *_: {}, method=method)
    assert study["method"] == method
    assert ("A deployment needs epsilon" in text, "\nepsilon" in text) == (True, False)


def test_a_networks_range_widens_for_a_tail_and_not_for_one_patient(tmp_path):
    def high_with(tail):
        tables = [labelled([0, 1] * 30, site) for site in range(3)]
        for table in tables:
            table["crp"] = np.linspace(50, 99, N).round(1)
        tables[0]["crp"][:tail] = 108.5
        return drafted_from(tmp_path, tables)[0]["data.columns.crp.range"][1]

    assert high_with(0) == high_with(1) < 108.5 < high_with(4)
