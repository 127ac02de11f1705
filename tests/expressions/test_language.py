"""What expressions mean, what is refused, and that no text runs as code."""

import random
import re
import sys

import numpy as np
import patsy
import pytest

from secure_fed import InputError
from secure_fed.expressions.bounds import bounds_of
from secure_fed.expressions.compiler import Compiler, condition_of
from secure_fed.expressions.functions import FUNCTIONS
from secure_fed.expressions.nodes import ExpressionError
from secure_fed.expressions.operations import OPERATIONS, evaluate
from secure_fed.expressions.syntax import tokens_of
from secure_fed.plan.formula_compiler import FormulaCompiler
from secure_fed.plan.view import nameable_columns
from secure_fed.study.keys.data_keys import Data
from tests.expressions.registry import DATA, DAYS, plan_of

STUDY = Data.model_validate(DATA)
COLUMNS = nameable_columns(STUDY)
NAN, FIRST = np.nan, DAYS[0].toordinal()
ROWS = {
    "age": np.array([18, 50, 70, NAN]),
    "sex": np.array([0, 1, NAN, 0]),
    "stage": np.array([0, 1, 2, NAN]),
    "treated": np.array([0, 1, 1, 0.0]),
    "ph.ecog": np.array([0, 1, 2, 2.0]),
    "blood pressure": np.array([90, 120, 150, 180.0]),
    "start": np.full(4, FIRST + 0.0),
    "end": FIRST + np.array([0, 7, 365, 730.0]),
}


def value_of(text):
    return Compiler(tokens_of(text), COLUMNS).value()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('age >= 18 and sex == "F"', [1, 0, NAN, NAN]),
        ("age > 60 & sex == 'f' | treated", [0, 1, 1, NAN]),
        ("age < 60 && !treated", [1, 0, 0, NAN]),
        ("~(AGE <= 50)", [0, 0, 1, NAN]),
        ("18 < age <= 70", [0, 1, 1, NAN]),
        ("age.between(18, 50)", [1, 1, 0, NAN]),
        ('stage %in% c("I", "III")', [1, 0, 1, 0]),
        ('stage not in ["I"]', [0, 1, 1, 1]),
        ("ph.ecog %in% 1:2", [0, 1, 1, 1]),
        ("!is.na(age) & sex.notna()", [1, 1, 0, 0]),
        ("`blood pressure` %/% 60 + Q('blood pressure') %% 60", [31, 2, 32, 3]),
        ("-ph.ecog^2", [0, -1, -4, -4]),
        ("np.log2(ph.ecog)", [NAN, 0, 1, 1]),
        ("ifelse(is.na(age), 0, pmin(age, 60))", [18, 50, 60, 0]),
        ("round(age / 7, 1)", [2.6, 7.1, 10, NAN]),
        ("(end - start).dt.days", [0, 7, 365, 730]),
        ('difftime(end, start, units = "weeks") >= 1', [0, 1, 1, 1]),
        ('end >= as.Date("2016-01-01")', [0, 0, 1, 1]),
        ("cut(age, c(18, 50, 95))", [NAN, 0, 1, NAN]),
        ("cut(age, c(18, 50, 95), include.lowest = TRUE)", [0, 0, 1, NAN]),
        ("pd.cut(age, bins=[-np.inf, 50, 70], right=False)", [0, 1, NAN, NAN]),
        ('ifelse(age > 60, "old", "Young")', [1, 1, 0, NAN]),
        ("factor(ph.ecog, levels = c(2, 1, 0))", [2, 1, 0, 0]),
    ],
)
def test_the_meaning_of_an_expression(text, expected):
    np.testing.assert_allclose(evaluate(value_of(text).node, ROWS), expected)


@pytest.mark.parametrize("kind", ["bs", "cr"])
def test_a_spline_is_patsys(kind):
    age = np.linspace(18, 95, 40)
    theirs = patsy.dmatrix(f"0 + {kind}(age, knots=[40, 55, 70], lower_bound=18, upper_bound=95)")
    ours = [evaluate(node, {"age": age}) for node in value_of(f"{kind}(age, [40, 55, 70])").columns]
    np.testing.assert_allclose(np.transpose(ours), theirs[:, kind == "cr" :], atol=1e-12)


def test_the_natural_splines_span_the_same_curves():
    age, knots = np.linspace(0, 120, 40), "c(18, 40, 55, 70, 95)"
    texts = "ns(age, knots=c(40, 55, 70))", "cr(age, knots=c(40, 55, 70))", f"rcs(age, {knots})"
    columns = [evaluate(node, {"age": age}) for text in texts for node in value_of(text).columns]
    assert len(columns) == 12
    assert np.linalg.matrix_rank([np.ones(40), *columns], 1e-8) == 5


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("status ~ age * sex", ["age", "sex=M", "age:sex=M"]),
        ("~ (age + crp + w)^2 - crp:w", ["age", "crp", "w", "age:crp", "age:w"]),
        ("status ~ relevel(stage, ref = 'III')", ["stage=I", "stage=II"]),
        ("status ~ sex + age %in% sex", ["sex=M", "sex=F:age", "sex=M:age"]),
        ("status ~ I(age^2) + {age ** 2} + offset(log(w + 1))", ["I(age^2)"]),
        (
            "treated ~ . - start - end - `blood pressure` - ph.ecog - stage",
            ["age", "crp", "sex=M", "w"],
        ),
    ],
)
def test_the_terms_of_a_formula(formula, names):
    assert FormulaCompiler(STUDY, None).regression(formula, as_amount=False).formula.names == names


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"formula": "status ~ agee"}, "in formula, 'agee' is not a column.*write 'age'"),
        ({"formula": "status ~ lgo(age)"}, "'lgo' is not a function that a site allows"),
        ({"formula": "status ~ I(age - mean(age))"}, r"mean\(\) would read other rows"),
        ({"formula": "status ~ I(age - age.max())"}, r"max\(\) would read other rows"),
        ({"formula": "status ~ scale(age)"}, "would read other rows"),
        ({"formula": "status ~ bs(age, df=5)"}, "declare the knots"),
        ({"formula": "status ~ I(age[1])"}, "would pick other rows"),
        ({"formula": "status ~ " + "I(" * 30 + "age" + ")" * 30}, "nested too deep"),
        ({"where": "-" * 500 + "age > 1"}, "in where, it is nested too deep"),
        ({"formula": "status ~ " + "*".join(f"I(age+{n})" for n in range(40))}, "too many terms"),
        ({"formula": "status ~ age^2"}, r"write I\(x\^2\)"),
        ({"formula": "status ~ end - start"}, r"write I\(a - b\)"),
        ({"formula": "status ~ age - 1"}, "removes the intercept"),
        ({"formula": "status ~ age + (1 | site)"}, "glm.sites"),
        ({"formula": "treated ~ treated + age"}, "on both sides"),
        ({"formula": "status ~ cut(age, [50, 70])"}, "both outer ends"),
        (
            {"formula": "Surv(days, status) ~ age"},
            "outcome is a time to an event; use the method cox",
        ),
        ({"where": "sex = 'F'"}, "compare with =="),
        ({"where": "sex == F"}, "quotation marks if it is a category"),
        ({"where": "sex == 'female'"}, "has no category 'female'; use one of 'F', 'M'"),
        ({"glm": {"where": "age > 18"}}, "glm.where is not a key.*move where to the top"),
        ({"glm": {"reference": {"sex": "M"}}}, "glm.reference is set beside formula"),
        ({"where": "age"}, "not true or false"),
        ({"where": "__import__('os').system('ls')"}, "not a function that a site allows"),
        ({"where": "sex == 'F'", "formula": "status ~ sex"}, "where leaves no second category"),
        ({"formula": "status ~ log(w)", "privacy": {"epsilon": 1.0}}, "has no bounds.*DP"),
        ({"formula": "status ~ age", "weights": "w", "privacy": {"epsilon": 1.0}}, "under DP"),
        ({"formula": "status ~ age", "weights": "ps"}, "in weights, 'ps' is not a column"),
        ({"method": "fedavg", "formula": "status ~ age"}, "formula is for glm, cox and statistics"),
    ],
)
def test_a_refusal_is_one_line_with_the_fix(keys, message):
    with pytest.raises(InputError, match=message) as refusal:
        plan_of(**{"formula": "status ~ age"} | keys)
    assert len(str(refusal.value).splitlines()) == 1


def test_a_formula_takes_the_place_of_the_columns_that_init_chose():
    assert plan_of(formula="status ~ sex", glm={"columns": ["age"]}).formula.names == ["sex=M"]


WORDS = [*(f"`{name}`" for name in COLUMNS), "age", "sex", "Inf", "-Inf", "NA", "TRUE", "0", "1"]
WORDS += [
    "2",
    "0.5",
    "50",
    "1e308",
    "1e999",
    "'F'",
    "'II'",
    "''",
    "'2020-01-01'",
    "[30, 50, 70]",
    "[]",
]
JOINS = [*"+-*/^:<>&|~,.=", "**", "==", "!=", "%in%", "%%", " and ", " if age > 1 else ", " in "]
NAMES = ["knots", "levels", "ref", "degree", "right", "raw", "labels", "bins", "columns", "event"]
HOSTILE = ["__import__('os')", "open('x', 'w')", "eval('1')", "(lambda: 1)()", "().__class__", "\0"]
HOSTILE += [
    "[x for x in age]",
    "f'{age}'",
    "(y := 1)",
    "*age",
    "\\",
    "#",
    ";",
    "\n",
    "é",
    "٣",
    "\ud800",
]


NUMBERS = ["age", "crp", "w", "treated", "ph.ecog", "(end - start)", "0", "0.5", "2", "-3", "50"]
FORMS = ["(# + #)", "(# - #)", "(# * #)", "(# / #)", "(#) ^ #", "(# %% #)", "log(#)", "sqrt(#)"]
FORMS += [
    "exp(#)",
    "abs(#)",
    "round(#, 1)",
    "pmin(#, #)",
    "(# > #)",
    "ifelse(# <= #, #, #)",
    "I(#)",
]
FORMS += ["(# == # | sex == 'F')", "is.na(#)", "(# %in% c(0, #))", "clip(#, #, #)", "C(#)"]
FORMS += ["cut(#, [0, 1, 50, Inf])", "bs(#, knots=#)", "ns(#, [#])", "poly(#, 2, raw=TRUE)"]


def made_up(rng, depth):
    """An expression that is mostly well formed, so that it gets past the parser."""
    draw = rng.random()
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(HOSTILE if draw < 0.01 else WORDS if draw < 0.15 else NUMBERS)
    if draw < 0.7:
        return re.sub("#", lambda _: made_up(rng, depth - 1), rng.choice(FORMS))
    parts = [made_up(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    if draw < 0.8:
        return f"({parts[0]}{rng.choice(JOINS)}{parts[-1]})"
    parts[1:] = [f"{rng.choice(NAMES)}=" * (rng.random() < 0.3) + part for part in parts[1:]]
    return f"{rng.choice([*FUNCTIONS, 'Q', 'offset', 'Surv'])}({', '.join(parts)})"


def damaged(rng, text):
    place = rng.randrange(len(text))
    junk = rng.choice([*HOSTILE, *JOINS, *"()[]{}`'\"", ""])
    return text if rng.random() < 0.7 else text[:place] + junk + text[place + rng.randint(0, 2) :]


def fuzz(seed, count):
    """Return how many texts were accepted. Any but a refusal is raised."""
    rng, accepted = random.Random(seed), 0
    rows = {
        name: np.linspace(*column.range or (FIRST, FIRST + 3000), 50)
        if not column.categories
        else np.arange(50.0) % len(column.categories)
        for name, column in COLUMNS.items()
    }
    for _ in range(count):
        left = rng.choice(
            ["status", made_up(rng, 1), f"Surv({made_up(rng, 1)}, {made_up(rng, 1)})"]
        )
        right = rng.choice("++*:/-").join(f"I({made_up(rng, 2)})" for _ in range(rng.randint(1, 2)))
        kind = rng.randrange(4)
        condition = made_up(rng, 3) + rng.choice(["", " > 0", " != age"])
        text = damaged(rng, f"{left} ~ {right}" if kind else condition)
        try:
            compiler = FormulaCompiler(STUDY, None)
            if kind == 0:
                nodes = [condition_of(text, COLUMNS)]
            else:
                view = (
                    compiler.description(text)
                    if kind == 1
                    else compiler.regression(text, as_amount=kind == 2)
                )
                view.data_of(STUDY)
                nodes = [each.node for each in view.derived.values()]
        except ExpressionError as refusal:
            message = str(refusal)
            assert "\n" not in message, text
            assert "; " in message, text
            continue
        except Exception as error:
            raise AssertionError(text) from error
        accepted += 1
        for node in nodes:
            assert {each.operation for each in node.walk()} <= {"column", "constant", *OPERATIONS}
            values = evaluate(node, rows)
            alone = evaluate(node, {name: own[7:8] for name, own in rows.items()})
            np.testing.assert_allclose(alone, values[7:8], err_msg=text)
            if bounds := bounds_of(node, COLUMNS):
                slack = 1e-5 * max(map(abs, bounds)) + 1e-12
                assert not ((values < bounds[0] - slack) | (values > bounds[1] + slack)).any(), text
    return accepted


@pytest.mark.parametrize("count", [1000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_fuzzing_finds_only_refusals_and_runs_no_code(count):
    events, is_watching = [], [False]

    def watch(event, arguments):
        if is_watching[0] and event.split(".")[0] in ("exec", "open", "import", "os", "subprocess"):
            events.append(event)

    sys.addaudithook(watch)
    plan_of(formula="status ~ ns(age, [50]) + cr(crp, [9])")  # so that all is imported
    is_watching[0] = True
    try:
        accepted, by_fuzzing = fuzz(0, count), list(events)
        eval("1")  # noqa: S307 (the control, which the hook must see)
    finally:
        is_watching[0] = False
    assert accepted > count / 20
    assert (by_fuzzing, events[-1]) == ([], "exec")
