import pytest

from benchmarks.inference import CASES
from tests.e2e.test_real_data import needs

pytestmark = [needs("clinical"), needs("heart"), pytest.mark.slow]


@pytest.mark.parametrize("case", ["heart", "azpro-poisson", "azpro-gaussian", "tcga", "tcga-folds"])
def test_a_fit_is_statsmodels_on_the_pooled_rows(case, tmp_path):
    figures = CASES[case](tmp_path)
    assert max(figures["estimate"], figures["error"]) < 0.01
    assert figures["sums"] <= 12
    if case == "tcga-folds":
        assert figures["concordance"] == pytest.approx(figures["pooled"], abs=0.01)


def test_table_1_is_the_pooled_one(tmp_path):
    gaps = CASES["table-1"](tmp_path)
    assert gaps["median"] == 0
    assert max(gaps.values()) < 0.01  # oldpeak's count is hidden, so its mean is an estimate
