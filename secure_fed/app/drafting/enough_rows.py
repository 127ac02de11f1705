"""Estimate whether the declared rows can outweigh the noise of an ε, and suggest one that fits."""

import math

from secure_fed.app.drafting.survey import Survey
from secure_fed.plan.mechanisms import MIN_NOISE
from secure_fed.study.keys.backbones import FIXED_WIDTHS, fixed_network
from secure_fed.study.keys.draft import Draft

_DELTA = 1e-5  # as `init` drafts it
_LARGEST_EPSILON = 10  # sites treat a larger ε as no DP at all

# The rarest class's rows must be this many times the length of the noise in one sum of features.
# Stained specimens look more alike than photographs do, and a table's classes overlap most of all.
_ROWS_TO_NOISE_IN_IMAGES, _ROWS_TO_NOISE_IN_SPECIMENS, _ROWS_TO_NOISE_IN_TABLES = 1, 2, 8
_MARGIN = 2  # the suggested ε has this many times less noise than the rows could just bear


def deviation_at(epsilon: float) -> float:
    """Return the least standard deviation of noise that makes one sum of sensitivity 1 private."""
    from dp_accounting import get_sigma_gaussian  # slow to import, and needed only under DP

    return float(get_sigma_gaussian(min(epsilon, 500), _DELTA))  # exp(ε) must not overflow


def shortage(outline: Draft, survey: Survey, epsilon: float) -> str | None:
    """Return a remark that suggests a larger ε or more rows, or None if the rows are enough.

    Args:
        outline: The study's `data`, and each site's declared rows.
        survey: What the files showed. The remark depends on it, so it is only for the terminal.
        epsilon: What the user asked for.
    """
    sites = len(outline["sites"])
    rows = sum(site["rows"] for site in outline["sites"].values())
    rarest = rows * (survey.rarest_share or _rarest_share(outline))
    bearable = rarest / _rows_for_each_deviation(outline, survey) / math.sqrt(sites)
    if (deviation := max(MIN_NOISE, deviation_at(epsilon))) <= bearable:
        return None
    wanted = bearable / _MARGIN
    own = _epsilon_for(wanted, epsilon)
    shared = _epsilon_for(wanted * math.sqrt(sites - 1), epsilon)
    remedies = [f"ε = {own:g}"] if own < math.inf else []
    if shared < own and shared <= _LARGEST_EPSILON:
        remedies.append(f"ε = {shared:g} with shared noise")
    remedies.append(f"about {_rounded_up(deviation / wanted):,.0f} times the rows")
    limit = ""
    if own == math.inf:
        limit = ", and with each site's own noise no ε would"
    elif own > _LARGEST_EPSILON:
        limit = f", but sites count an ε above {_LARGEST_EPSILON} as no DP"
    return (
        f"the {rows:,} declared rows are too few for ε = {epsilon:g}, and noise is likely to spoil "
        f"the model; {' or '.join(remedies)} would do{limit}. `secure-fed sweep` measures the cost"
    )


def _rarest_share(outline: Draft) -> float:
    even = 1 / max(2, len(outline["data.classes"] or ()))
    prevalence: float = outline["data.prevalence"] or even
    return prevalence if outline["data.time_bins"] else min(prevalence, 1 - prevalence)


def _rows_for_each_deviation(outline: Draft, survey: Survey) -> float:
    if not outline.is_table:
        ratio = _ROWS_TO_NOISE_IN_SPECIMENS if survey.stains_differ else _ROWS_TO_NOISE_IN_IMAGES
        return ratio * math.sqrt(FIXED_WIDTHS[fixed_network(outline)])
    width = sum(len(column["categories"] or "1") for column in outline["data.columns"].values())
    if outline["data.shape"]:  # embeddings gather about their classes as an image's features do
        return _ROWS_TO_NOISE_IN_IMAGES * math.sqrt(math.prod(outline["data.shape"]))
    return _ROWS_TO_NOISE_IN_TABLES * math.sqrt(max(1, width))


def _epsilon_for(deviation: float, least: float) -> float:
    """Return a round ε of at least `least` that needs no more noise than this, or infinity."""
    if deviation < MIN_NOISE:
        return math.inf
    if deviation_at(least) <= deviation:
        return least
    rounds = (digit * 10.0**power for power in range(-3, 2) for digit in (1, 1.5, *range(2, 10)))
    return next((each for each in rounds if deviation_at(each) <= deviation), math.inf)


def _rounded_up(factor: float) -> float:
    """Round up to one significant figure."""
    unit = 10.0 ** math.floor(math.log10(factor))
    return math.ceil(factor / unit) * unit
