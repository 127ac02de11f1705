"""The expansion of a formula's terms, against formulaic's parser."""

import pytest
from formulaic.parser import DefaultFormulaParser
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_fed.expressions.model_terms import MAX_ORDER, expand
from secure_fed.expressions.nodes import ExpressionError

OPERATORS = st.sampled_from(["+", "+", "-", "*", ":", "/"])
SKELETONS = st.recursive(
    st.sampled_from(["v0", "v1", "v2", "v3", "v4"]),
    lambda part: st.one_of(
        st.tuples(part, OPERATORS, part).map(" ".join),
        st.tuples(part, OPERATORS, part).map(lambda three: "( {} {} {} )".format(*three)),
        st.tuples(part, st.sampled_from("23")).map(
            lambda two: "( {} + v5 + v6 ) ** {}".format(*two)
        ),
    ),
    max_leaves=7,
)


def by_formulaic(skeleton):
    terms = [
        [each.expr for each in t.factors] for t in DefaultFormulaParser().get_terms(skeleton).root
    ]
    terms.remove(["1"])
    return sorted((tuple(sorted(int(name[1:]) for name in term)) for term in terms), key=len)


@settings(max_examples=300)
@given(SKELETONS)
def test_the_terms_and_their_order_are_formulaics(skeleton):
    try:
        expected = by_formulaic(skeleton)
    except TypeError:  # terms are nested in nothing
        expected = None
    if expected is None or max(map(len, expected), default=0) > MAX_ORDER:
        with pytest.raises(ExpressionError):
            expand(skeleton)
    else:
        assert expand(skeleton) == expected


@pytest.mark.parametrize(
    "skeleton", ["1 + v0", "+ v0", "v0 - 0", "v0 - 1 + 1", "v0 + - v1", "( - v1 + v0 ) * v2"]
)
def test_signs_and_intercepts_are_read_as_formulaic_reads_them(skeleton):
    assert expand(skeleton) == by_formulaic(skeleton)


@pytest.mark.parametrize(
    ("skeleton", "terms"),
    [
        ("v1 %in% v0", [(0, 1)]),
        ("( v1 + v2 ) %in% v0", [(0, 1), (0, 2)]),
        ("v2 %in% ( v0 + v1 )", [(0, 1, 2)]),
        ("v0 * v1 %in% v2", [(0,), (1, 2), (0, 1, 2)]),
    ],
)
def test_nesting_gives_rs_terms_and_not_the_outer_one_that_formulaic_adds(skeleton, terms):
    assert expand(skeleton) == terms


@pytest.mark.parametrize(
    ("skeleton", "cause"),
    [
        *((each, "cannot be read") for each in ("v0 +", "v0 v1", "( v0", "v0 )", "* v0", "()")),
        ("( " * 2000 + "v0" + " )" * 2000, "cannot be read"),
        ("0 + v0", "removes the intercept"),
        ("v0 : 2", "a number as a term"),
        (" * ".join(f"v{number}" for number in range(40)), "too many terms"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_skeleton_is_refused(skeleton, cause):
    with pytest.raises(ExpressionError, match=cause):
        expand(skeleton)
