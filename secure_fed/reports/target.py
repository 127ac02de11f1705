"""Prepare the part of a run's report that needs no target labels, for `templates/target.html`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator, PercentFormatter

from secure_fed.coordinator.metrics import RunMetrics
from secure_fed.reports import plots
from secure_fed.reports.plots import COLOURS, embed

# These errors of the estimate were measured with `python -m benchmarks.shifts criteria`.
MEAN_ERROR, NINE_IN_TEN_WITHIN = 0.09, 0.18

_MOST_COLOURED = 10  # With more classes than this, the rarest share one colour.
_CROWDED = 0.3  # The page warns if a class's predicted share exceeds the sites' by this much.


def shown(metrics: RunMetrics) -> dict[str, Any] | None:
    """Return the section's figures, or None unless the run predicts classes on a target."""
    notes = {entry.round: entry.notes for entry in metrics.rounds}
    mixes, estimates, at_sites = (
        {number: own[name] for number, own in notes.items() if name in own}
        for name in ("target_mix", "estimated_accuracy", "sites_mix")
    )
    if not mixes:
        return None
    classes, mix = metrics.classes, mixes[max(mixes)]
    sites = at_sites[max(at_sites)] if at_sites else None
    rows = list(zip(classes, mix, sites or [None] * len(mix), strict=True))
    crowded = [row for row in rows if row[2] is not None and row[1] - row[2] > _CROWDED]
    estimate = estimates.get(max(mixes))
    return {
        "rows": rows,
        "has_sites": sites is not None,
        "crowded": crowded,
        "estimate": estimate,
        "errors": [round(100 * error) for error in (MEAN_ERROR, NINE_IN_TEN_WITHIN)],
        "mix_figure": _mix_by_round(mixes, sites, classes),
        "estimate_figure": _estimate_by_round(estimates) if len(estimates) > 1 else None,
    }


def summary(metrics: RunMetrics) -> list[str]:
    """Return a line with the estimated accuracy on the target, unless labels gave a true score."""
    notes = metrics.rounds[-1].notes if metrics.rounds else {}
    if "estimated_accuracy" not in notes or metrics.scored_on not in ("held-out rows", "none"):
        return []
    return [
        f"Estimated accuracy on the target, without labels: {notes['estimated_accuracy']:.0%}. "
        f"On benchmarks this estimate is off by {100 * MEAN_ERROR:.0f} points on average."
    ]


def _mix_by_round(
    mixes: Mapping[int, Sequence[float]], sites: Sequence[float] | None, classes: Sequence[str]
) -> str:
    figure, axes = plots.canvas(5.6, 3.1)
    first, last = min(mixes), max(mixes)
    places, shares = [float(number) for number in mixes], np.array(list(mixes.values()))
    width = np.full(len(places), 0.85)
    ticks = MaxNLocator(6, integer=True).tick_values(first, last)
    ticks = [tick for tick in ticks if tick in mixes] or [last]
    labels = [f"{tick:.0f}" for tick in ticks]
    if sites is not None:
        wide = max(0.85, (last - first) / 12)
        places.append(last + 0.5 + 1.5 * wide)
        shares, width = np.vstack([shares, sites]), np.append(width, wide)
        ticks, labels = [*ticks, places[-1]], [*labels, "Sites"]
    names = plots.short(classes)
    if len(names) > _MOST_COLOURED:
        order = np.argsort(-shares.mean(0))
        named, rest = np.sort(order[: _MOST_COLOURED - 1]), order[_MOST_COLOURED - 1 :]
        shares = np.column_stack([shares[:, named], shares[:, rest].sum(1)])
        names = [*(names[number] for number in named), "All others"]
    bottoms = shares.cumsum(1) - shares
    bars = [
        axes.bar(places, shares[:, n], width, bottoms[:, n], color=colormaps["tab10"](n))[0]
        for n in range(len(names))
    ]
    axes.set_xticks(ticks, labels)
    axes.set(xlabel="Round", ylabel="Share of the rows", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(bars[::-1], names[::-1], loc="outside right upper")
    return embed(figure)


def _estimate_by_round(estimates: Mapping[int, float]) -> str:
    figure, axes = plots.canvas(3.8, 3.1)
    rounds, values = list(estimates), np.array(list(estimates.values()))
    for error in (MEAN_ERROR, NINE_IN_TEN_WITHIN):
        axes.fill_between(
            rounds, values - error, values + error, color=COLOURS[0], alpha=0.12, lw=0
        )
    axes.plot(rounds, values, "o-", markersize=3)
    axes.set(xlabel="Round", ylabel="Estimated accuracy", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return embed(figure)
