"""The event is the one that the words mean, or the user is asked. The alphabet has no say."""

import numpy as np
import pytest

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.read import read
from tests.data.tables import write

N = 60


def drafted(folder, *values, column="outcome", **options):
    """Each site's outcomes cycle through its own list of values, or through the only one."""
    sites = []
    for site in range(3):
        own, rng = values[site % len(values)], np.random.default_rng(site)
        table = {"age": rng.integers(30, 90, N), column: np.resize(own, N)}
        table |= {"days": rng.uniform(1, 400, N).round(1)} if "time" in options else {}
        sites.append(write(folder / f"{'abc'[site]}.csv", table))
    notes = draft_study(sites, None, column, folder / "study.toml", force=True, **options)
    study = Study.load(folder / "study.toml")
    return study, "\n".join(notes), read(sites[0], study.compiled.plan.data, "required")


PLAIN = [
    ("case", "control"),
    ("died", "survived"),
    ("Dead", "Alive"),
    ("Dead of disease", "No evidence of disease"),
    ("Dead of disease", "Alive with disease"),
    ("1:DECEASED", "0:LIVING"),
    ("non-survivor", "survivor"),
    ("abnormal", "normal"),
    ("PNEUMONIA", "NORMAL"),
    ("malignant", "benign"),
    ("COVID", "non-COVID"),
    ("glioma", "no_tumor"),
    ("tumor", "notumor"),
    ("Parasitized", "Uninfected"),
    ("Relapse", "Relapse-free"),
    ("death", "discharged"),
    ("TRUE", "FALSE"),
    ("Ja", "Nein"),
    ("+", "-"),
    ("1", "0"),
    ("1", "-1"),
]


@pytest.mark.parametrize(("event", "other"), PLAIN)
def test_a_plain_event_is_taken_and_printed(tmp_path, event, other):
    study, notes, rows = drafted(tmp_path, [event, other, other], method="glm")
    assert study["data.classes"] == [other, event]
    assert f"{event!r} is the event" in notes
    assert rows.y[:3].tolist() == [1, 0, 0]
    assert drafted(tmp_path, [event, other], time="days")[2].y[:2, 1].tolist() == [1, 0]


@pytest.mark.parametrize(
    "values",
    [["A", "B"], ["1", "2"], ["good", "poor"], ["failure", "success"], ["died", "relapsed"]],
)
@pytest.mark.parametrize("options", [{}, {"method": "glm"}, {"method": "cox", "time": "days"}])
def test_any_other_event_is_asked_for(tmp_path, values, options):
    with pytest.raises(InputError, match=r"'outcome' holds.*give --event"):
        drafted(tmp_path, values, **options)
    y = drafted(tmp_path, values, event=values[0].upper(), **options)[2].y
    assert (y[:2, 1] if "time" in options else y[:2]).tolist() == [1, 0]


def test_groups_need_no_event(tmp_path):
    assert drafted(tmp_path, ["B", "A"], method="statistics")[0]["data.classes"] == ["A", "B"]


def test_a_wrong_event_is_named(tmp_path):
    with pytest.raises(InputError, match="no value 'dead'; give --event one of 'A', 'B'"):
        drafted(tmp_path, ["A", "B"], event="dead")
    with pytest.raises(InputError, match="--event is for classes"):
        drafted(tmp_path, range(N), task="regression", event="1")


def test_sites_may_spell_the_outcome_differently(tmp_path):
    study, _, rows = drafted(tmp_path, ["TRUE", "FALSE"], ["1", "0"], ["yes", "no"], method="glm")
    assert (study["data.classes"], rows.y[:2].tolist()) == (["0", "1"], [1, 0])


def test_one_class_may_be_set_against_the_rest(tmp_path):
    values = ["home", "died", "hospice"]
    with pytest.raises(InputError, match="give --event"):
        drafted(tmp_path, values, method="glm")
    assert drafted(tmp_path, values, method="glm", event="died")[2].y[:3].tolist() == [0, 1, 0]
    with pytest.raises(InputError, match=r"'died\.' is not one of the classes"):
        drafted(tmp_path, ["died.", *values * 20], method="glm", event="died")


def test_several_kinds_of_event_are_asked_about_and_then_compete(tmp_path):
    cox = {"method": "cox", "time": "days"}
    with pytest.raises(InputError, match=r"'0', '1', '2'.*give --event"):
        drafted(tmp_path, [0, 1, 2], **cox)
    _, notes, rows = drafted(tmp_path, [0, 1, 2], event="1", **cox)
    assert rows.y[:3, 1].tolist() == [0, 1, 2]
    assert "'1' is the event, '2' a competing event, and '0' censoring" in notes
    with pytest.raises(InputError, match="give --censored"):
        drafted(tmp_path, [1, 2, 3], event="2", **cox)
    rows = drafted(tmp_path, [1, 2, 3], event="2", censored=["3"], **cox)[2]
    assert rows.y[:3, 1].tolist() == [2, 1, 0]
    rows = drafted(tmp_path, ["alive", "dead", "lost to follow-up"], **cox)[2]
    assert rows.y[:3, 1].tolist() == [0, 1, 0]


def test_a_rare_kind_of_event_is_not_listed(tmp_path):
    values = ["murdered", *["alive", "relapse"] * 30]
    study, _, rows = drafted(tmp_path, values, method="cox", time="days", event="relapse")
    assert "murdered" not in (tmp_path / "study.toml").read_text()
    assert (study["data.competing"], rows.y[0, 1]) == (["(any other)"], 2)
    values = ["emigrated", *["alive", "dead"] * 30]
    study, _, rows = drafted(tmp_path, values, method="cox", time="days")
    assert (study["data.classes"], rows.y[0, 1]) == (["alive", "dead", "(any other)"], 0)


def test_a_column_that_marks_censoring_is_inverted_or_asked_about(tmp_path):
    assert drafted(tmp_path, [0, 1], column="CNSR", time="days")[0]["data.positive"] == ["0"]
    assert drafted(tmp_path, ["no", "yes"], column="alive", time="days")[2].y[0, 1] == 1
    with pytest.raises(InputError, match="give --event"):
        drafted(tmp_path, [0, 1], column="cens", time="days")


@pytest.mark.parametrize("gap", ["", "NA", "unknown", "99", "9"])
@pytest.mark.parametrize("options", [{}, {"method": "glm"}, {"method": "cox", "time": "days"}])
def test_a_row_with_no_outcome_is_left_out_and_counted(tmp_path, gap, options):
    study, notes, rows = drafted(tmp_path, [0, 1, 1, 0, 0, gap], **options)
    assert (study["data.classes"], study["sites.a.rows"]) == (["0", "1"], 50)
    assert (len(rows), rows.tally.unlabelled) == (50, 10)
    assert "'a.csv' has no label in 10 of its rows" in notes
    assert "in 10 of its rows" not in (tmp_path / "study.toml").read_text()


def test_a_code_for_missing_is_no_measured_outcome(tmp_path):
    study, _, rows = drafted(tmp_path, [*np.arange(29) / 4, -999], method="glm")
    assert (study["data.label_range"][0], rows.y.min(), rows.tally.unlabelled) == (0, 0, 2)


def test_blanks_beside_only_events_are_not_dropped_as_unknown(tmp_path):
    with pytest.raises(InputError, match="holds only '1' and blanks"):
        drafted(tmp_path, ["1", ""], time="days")


def test_each_of_several_labels_has_its_own_yes(tmp_path):
    rng, labels = np.random.default_rng(0), ["heart", "lung"]
    sites = []
    for name in "abc":
        table = {"age": rng.integers(30, 90, N), "heart": ["abnormal", "normal"] * 30}
        sites.append(write(tmp_path / f"{name}.csv", table | {"lung": ["left", "right"] * 30}))
    with pytest.raises(InputError, match=r"'lung' holds 'left', 'right'.*--event"):
        draft_study(sites, None, labels, tmp_path / "study.toml")
    draft_study(sites, None, labels, tmp_path / "study.toml", event="left")
    assert Study.load(tmp_path / "study.toml")["data.positive"] == ["abnormal", "left"]
