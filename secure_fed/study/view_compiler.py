"""Compile a study's `formula`, `where` and `weights` into an `AnalysisView`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from secure_fed.errors import InputError
from secure_fed.expressions.compiler import Compiler, condition_of
from secure_fed.expressions.nodes import UNDEFINED, Derived, ExpressionError, Node, constant
from secure_fed.expressions.syntax import tokens_of
from secure_fed.expressions.values import apply, as_number
from secure_fed.plan.declaration import Declaration
from secure_fed.plan.formula_compiler import FormulaCompiler
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.terms import Terms
from secure_fed.plan.view import (
    TREATMENT_WEIGHT,
    AnalysisView,
    BalanceColumns,
    Propensity,
    nameable_columns,
)
from secure_fed.study.keys.settings import Settings, Weighting
from secure_fed.study.keys.spelling import normalise

MAX_BALANCED = 300  # rows of the table of standardised differences
_REPLACED_BY_FORMULA = ("interactions", "reference")  # `columns`, which `init` writes, gives way


@contextmanager
def _in_key(key: str) -> Iterator[None]:
    try:
        yield
    except ExpressionError as error:
        raise InputError(f"in {key}, {error}") from None


def compile_view(
    settings: Settings, method: Declaration, earlier: Terms | None
) -> AnalysisView | None:
    """Return a study's view, or None if it has none of the three keys.

    Args:
        settings: The study, whose `[data]` section has been checked.
        method: Its method.
        earlier: The plan of the analysis that `weights` names, if it names one.

    Raises:
        InputError: If a key is refused. The one line names the key and the fix.
    """
    data, keys = settings.data, ("formula", "where", "weights", "weighting")
    if not (given := [key for key in keys if getattr(settings, key) is not None]):
        return None
    if data.kind != "table":
        raise InputError(f"{given[0]} is for tables, and data.kind is {data.kind}; remove it")
    is_ours = method.name in BUILT_IN and not method.scales_values
    if not is_ours and (others := [key for key in given if key != "where"]):
        raise InputError(
            f"{others[0]} is for glm, cox and statistics, not {method.name}; remove it"
        )
    if settings.weighting and not earlier:
        raise InputError("weighting is for weights that name an earlier analysis; remove it")
    with _in_key("where"):
        where = None
        if settings.where is not None:
            where = condition_of(settings.where, nameable_columns(data))
    compiler = FormulaCompiler(data, where, needs_bounds=settings.private)
    view, options = (
        AnalysisView(where, tuple(sorted(data.columns))),
        getattr(settings, method.options_key, None),
    )
    if settings.formula is not None:
        for key in (key for key in _REPLACED_BY_FORMULA if getattr(options, key, None)):
            raise InputError(
                f"{method.options_key}.{key} is set beside formula; remove one of them"
            )
        family = getattr(options, "family", None)
        with _in_key("formula"):
            if method.formula:
                view = compiler.regression(
                    settings.formula, as_amount=family in ("gaussian", "poisson")
                )
            else:
                view = compiler.description(settings.formula)
        task = view.data_of(data).task
        is_timed = task == "survival"
        if method.formula and task not in method.tasks and (is_timed or "survival" in method.tasks):
            problem = "a time to an event; use the method cox, or name another outcome"
            if not is_timed:
                problem = f"no time to an event, which {method.name} needs; write Surv(time, event)"
            raise InputError(f"in formula, the outcome is {problem}")
    texts = {"where": settings.where, "formula": settings.formula}
    view = replace(view, written={k: " ".join(text.split()) for k, text in texts.items() if text})
    if settings.weights is None:
        return view
    if settings.private:
        raise InputError(
            "weights need robust errors and a table of balance, which have no form under DP; "
            "remove weights, or adjust for the confounders in the formula"
        )
    if getattr(options, "errors", "robust") != "robust":
        raise InputError(f"{method.options_key}.errors must be robust with weights; remove it")
    with _in_key("weights"):
        if earlier:
            return _weighted_by_fit(view, settings, earlier)
        return _weighted_by_column(view, settings, compiler)


def _weighted_by_fit(view: AnalysisView, settings: Settings, earlier: Terms) -> AnalysisView:
    name, formula, data = settings.weights or "", earlier.formula, earlier.data
    if formula is None or formula.link != "logit" or formula.weights:
        raise ExpressionError(
            f"{name!r:.60} is not an unweighted logistic regression; name a glm whose outcome is "
            "the treatment"
        )
    sites = getattr(earlier.options, "sites", "ignored")
    if sites not in ("fixed", "ignored"):
        raise ExpressionError(f'{name!r:.60} has {sites} intercepts; set its glm.sites to "fixed"')
    own, keys = earlier.view or AnalysisView(), settings.weighting or Weighting()
    treatment = Derived(Node("column", column=data.label or ""), categories=tuple(data.classes))
    treatment = own.outcome.value if own.outcome else treatment
    propensity = Propensity(
        name,
        formula,
        treatment,
        own.where,
        sites == "fixed",
        keys.estimand,
        keys.stabilised,
        keys.limit,
    )
    covariates: dict[str, Derived] = {}
    for column in formula.variables:
        derived = formula.derived.get(column) or _as_it_is(column, earlier)
        if not derived.basis:
            covariates[column] = derived
        else:  # a reader wants the balance of age, and not that of its spline's columns
            covariates |= {each: _as_it_is(each, earlier) for each in derived.node.columns}
    balance = _balance(data.label or "", treatment, covariates)
    return replace(view, weights=TREATMENT_WEIGHT, propensity=propensity, balance=balance)


def _as_it_is(name: str, of: Terms | Settings) -> Derived:
    column = nameable_columns(of.source if isinstance(of, Terms) else of.data)[name]
    node = Node("column", column=name)
    if column.categories:
        return Derived(node, categories=tuple(column.categories))
    low, high = column.range or [float(day.toordinal()) for day in column.dates or ()]
    return Derived(node, (low, high), is_date=bool(column.dates))


def _balance(
    treatment: str, arms: Derived, covariates: dict[str, Derived]
) -> BalanceColumns | None:
    if sum(len(each.categories) or 1 for each in covariates.values()) > MAX_BALANCED:
        raise ExpressionError(
            f"the table of balance would have over {MAX_BALANCED} rows; use fewer columns"
        )
    return BalanceColumns(treatment, arms, dict(sorted(covariates.items()))) if covariates else None


def _weighted_by_column(
    view: AnalysisView, settings: Settings, compiler: FormulaCompiler
) -> AnalysisView:
    text, columns = settings.weights or "", nameable_columns(settings.data)
    plain = next((name for name in columns if normalise(name) == normalise(text)), None)
    own = Compiler(tokens_of(f"`{plain}`" if plain else text), columns)
    weight, name = as_number(own.value()), plain or own.parsed.text
    if weight.kind == "date":
        raise ExpressionError(f"{name!r:.60} is a date; give a number")
    low, high = compiler.derived(weight, name).range or (0.0, math.inf)
    if high <= 0:
        raise ExpressionError(f"{name!r:.60} is never above 0; give a positive weight")
    node = apply("choose", apply("at_most", constant(0), weight.node), weight.node, UNDEFINED)
    if view.formula and name in view.formula.variables:
        name = f"{name} (as a weight)"
    derived = view.derived | {name: Derived(node, (max(low, 0.0), high))}
    view = replace(view, weights=name, derived=derived)
    if not (compared := compiler.first_comparison):
        return view
    # Nothing says what such weights were made from, so all the study's other columns are compared.
    outcome = view.outcome and filter(None, (view.outcome.value, view.outcome.duration))
    used = {*weight.node.columns, *compared[1].node.columns}
    used |= {column for each in outcome or () for column in each.node.columns}
    others = {each: _as_it_is(each, settings) for each in settings.data.columns if each not in used}
    return replace(view, balance=_balance(*compared, others))
