"""What cannot be fitted gets its cause and its column, and no numbers."""

import re

import numpy as np
import pytest

from secure_fed import InputError
from tests.analyses.cohorts import FAMILIES, WARDS, cohort, fit, prepared

NUMBER = {"extra": {"range": [0, 100]}}
ANY_CELL = {"privacy.min_cell": 1}
WITH_EVENTS = ("binomial", "poisson", "cox")


def refusal(*arguments):
    with pytest.raises(InputError) as refused:
        fit(*arguments)
    return str(refused.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_collinear_columns(family):
    frame = cohort(family)
    frame["extra"] = 3 * frame.age - frame.platelets / 7 + 1
    text = refusal(family, frame, {}, NUMBER)
    assert text.startswith("'platelets' is collinear with 'age', 'extra', so")
    assert fit(family, frame, {"ridge": 1}, NUMBER)["extra"][1] > 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("place", [0, 3])
def test_a_category_with_no_rows(family, place):
    columns = {"ward": {"categories": [*WARDS[:place], "attic", *WARDS[place:]]}}
    assert "'attic' of 'ward' has no rows" in refusal(family, cohort(family), {}, columns)


def test_an_interaction_with_no_rows():
    frame = cohort("gaussian")
    frame["sex"] = np.where((frame.index % 2 == 0) | (frame.ward == "west"), "f", "m")
    keys, columns = {"interactions": [["sex", "ward"]]}, {"sex": {"categories": ["f", "m"]}}
    assert "no row has 'sex=m:ward=west'" in refusal("gaussian", frame, keys | ANY_CELL, columns)
    named = "have the category 'm' of 'sex' with the category 'west' of 'ward'"
    assert named in refusal("gaussian", frame, keys, columns)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_constant_column(family):
    text = refusal(family, cohort(family).assign(extra=0.1), {}, NUMBER)
    assert "'extra' is 0.1 in every row" in text


@pytest.mark.parametrize("family", FAMILIES)
def test_what_differs_only_between_sites_cannot_be_estimated(family):
    frame = cohort(family)
    text = refusal(family, frame.assign(extra=frame.site * 0.7), {}, NUMBER)
    assert re.match("'extra' does not differ among .* within any one site", text)


@pytest.mark.parametrize("family", WITH_EVENTS)
def test_no_events(family):
    text = refusal(family, cohort(family).assign(y=0))
    assert "have no events" in text
    assert "'y'" in text


@pytest.mark.parametrize("family", WITH_EVENTS)
@pytest.mark.parametrize("ward", ["east", "west"])
def test_a_category_with_no_events(family, ward):
    frame = cohort(family)
    frame.loc[frame.ward == ward, "y"] = 0
    text = refusal(family, frame)
    assert f"{ward!r} of 'ward' has no events" in text
    assert "separation" in text
    assert fit(family, frame, {"ridge": 4})["age"][1] > 0


@pytest.mark.parametrize("rows", [40, 600, 20_000])
@pytest.mark.parametrize("family", ["binomial", "cox"])
def test_a_number_that_separates_all_rows(family, rows):
    frame = cohort(family, rows)
    frame["extra"] = np.random.default_rng(0).uniform(0, 100, rows)
    frame["y"], frame["months"] = (frame.extra > 50) * 1, 100 - frame.extra
    text = refusal(family, frame, ANY_CELL, NUMBER)
    assert text.startswith("'extra' predicts 'y' perfectly")


@pytest.mark.parametrize("family", WITH_EVENTS)
@pytest.mark.parametrize("count", [1, 50])
def test_a_number_that_separates_a_few_rows(family, count):
    frame = cohort(family).assign(extra=0.0)
    frame.loc[frame.index[frame.y == 0][:count], "extra"] = 1.0
    assert refusal(family, frame, ANY_CELL, NUMBER).startswith("'extra' predicts 'y' perfectly")


def test_an_outcome_that_follows_exactly():
    frame = cohort("gaussian")
    assert "'y' follows exactly from 'age'" in refusal("gaussian", frame.assign(y=frame.age / 3))
    assert "'y' is 2 in every row" in refusal("gaussian", frame.assign(y=2.0))


def test_a_fit_that_does_not_converge():
    text = refusal("binomial", cohort("binomial"), {"rounds": 2})
    assert "did not converge in 2 Newton steps" in text
    assert "'age'" in text


def test_negative_counts():
    frame = cohort("poisson")
    frame.loc[:1, "y"] = -1
    assert "'y' is negative in fewer than 10 rows" in refusal("poisson", frame)


def test_too_few_complete_rows():
    frame = cohort("binomial")
    frame.loc[3:, "platelets"] = np.nan
    assert "fewer than 10 have every value, and 'platelets' has the most gaps" in refusal(
        "binomial", frame
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("value", [1e30, -1e300])
def test_a_value_too_large(family, value):
    frame = cohort(family)
    frame.loc[5, "age"] = value
    assert refusal(family, frame).startswith("'age' has a value too large")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"aggregation.threshold": 3}, "needs all 4 sites in every sum"),
        ({"columns": ["height"]}, "glm.columns names 'height'"),
        ({"columns": ["age"], "interactions": [["age", "ward"]]}, "not in the model itself"),
        ({"interactions": [["age", "ward"], ["ward", "AGE"]]}, "glm.interactions has"),
        ({"reference": {"ward": "attic"}}, "use 'east', 'north', 'west'"),
        ({"reference": {"age": "1"}}, "has no categories"),
        ({"offset": "ward"}, "no column of numbers"),
        ({"family": "Poisson"}, "data.task = 'regression'"),
        ({"data.classes": ["0", "1", "2"]}, "has 3 classes"),
        ({"data.columns.ward.categories": list(range(400))}, "401 terms"),
    ],
)
def test_a_wrong_study(keys, complaint):
    with pytest.raises(InputError, match=complaint):
        prepared("binomial", cohort("binomial", sites=4), keys)
