"""Take a total apart by the way in which each site's values were rounded."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fed.clients.site import Site
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.grid import MOST_HALVINGS, updates_of
from secure_fed.plan.schedule import PlannedSum
from secure_fed.protocols.derive import digest
from secure_fed.protocols.fixed_point import Contribution, Layout, dither_of
from secure_fed.protocols.messages import Position
from secure_fed.runtime.broadcasts import StepInput, compose_broadcast, fill_fields
from secure_fed.threat_models.deviant import change_sums
from secure_fed.threat_models.federation import Federation, View, federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.honest import HonestRounds
from secure_fed.threat_models.lab import MANY_ROUNDS, Lab, correlation

Reals = NDArray[np.float64]

_SIZES = (47, 53, 61)
_AGREEMENT_ROUNDS = 6
_DITHER_ROUNDS = 80
_VALUES = 192  # of the head, which the attack on the dither tries to split
_TYPICAL_STEPS = 0.15  # the size of a site's update on the grid that the attacker asks for


def _at_full_precision(planned: PlannedSum) -> PlannedSum:
    segments = [replace(each, resolution=None) for each in planned.spec.layout.segments]
    return replace(planned, spec=replace(planned.spec, layout=Layout(segments, len(_SIZES))))


def _solutions(view: View) -> NDArray[np.int64]:
    """List every choice of one count for each site whose rounded rates give the total."""
    (segment,), rounded = view.layout.segments, []
    for rows in _SIZES:
        layout = Layout([replace(segment, shape=(rows + 1,))], len(_SIZES))
        rates = Contribution(layout, {segment.name: np.arange(rows + 1) / rows})
        rounded.append(layout.integers(rates.words()).astype(np.int64))
    total = round(float(view.total[segment.name]) * view.layout.scales[0])
    return np.argwhere(sum(np.ix_(*rounded)) == total)


def agreement_grid(lab: Lab) -> Iterator[Finding]:
    """Solve COPA's total of three rates, each a count over a known number of rows."""
    rows = lab.dealt(_SIZES)
    keys = {"copa": {"confidence": 0.0}, "training": {"augment": True, "batch_size": 16}}
    plan = lab.plan_of(rows, "masked", None, method="copa", rounds=_AGREEMENT_ROUNDS, **keys)

    def solve(against: str, *, control: bool) -> Trial:
        with federation(plan, rows) as made:
            if control:
                change_sums(made, _at_full_precision)
            rounds = HonestRounds(made, lab.auxiliary.x[:16])
            sums = [rounds.run_round()["agreement"] for _ in range(plan.rounds)]
        solved, choices = [], []
        for each in sums:
            rates = np.array([float(each.truth[site]["agreement"]) for site in rows])
            if rates.mean() in (0, 1):  # any total of none, or of all, says that much
                continue
            fits = _solutions(each.view) / _SIZES
            solved.append(len(fits) == 1 and np.allclose(fits[0], rates))
            choices.append(len(fits))
        more = {"median_solutions": statistics.median(choices or [0])}
        return Trial(against, statistics.fmean(solved or [0]), more=more)

    yield Finding(
        "agreement-grid",
        "curious coordinator",
        "Solve COPA's total of three sites' agreement rates for each site's own",
        "share of the rounds whose total has one solution, the true one",
        0.5,
        solve("rates at full precision", control=True),
        solve("rates on a grid that all sites share", control=False),
    )


def _public_key(position: Position, site: str) -> bytes:
    return digest("public dither", position, site)


class _DithersPublicly(Site):
    def _compute(self, planned: PlannedSum, given: StepInput, draft: Tensors) -> Contribution:
        contribution = super()._compute(planned, given, draft)
        contribution._dither_key = _public_key(planned.spec.position, self._name)
        return contribution


def _head_in_steps(
    made: Federation, model: Tensors, round_: int, halvings: int
) -> tuple[Reals, Reals, Reals]:
    """Return one sum's total of heads, the dither that the attacker assumes, and the true parts."""
    position = made.schedule.position(round_, "update")
    step = made.plan.steps[position.step]
    grid = bytes([halvings] * len(updates_of(step, 16)))
    broadcast = compose_broadcast(**fill_fields(step.fields, model), grid=grid)
    view = made.conduct(position, broadcast, made.handlers)
    index = [segment.name for segment in view.layout.segments].index("head")
    start, scale = view.layout.starts[index], view.layout.scales[index]
    total = np.rint(view.total["head"].flatten()[:_VALUES].numpy() * scale)
    dither = [dither_of(_public_key(position, s), start, start + len(total)) for s in made.sites]
    truth = [made.truth[site]["head"].flatten()[:_VALUES].numpy() for site in made.sites]
    return total, np.array(dither) / 2**16, np.array(truth, np.float64) * scale


def _split(totals: Reals, dithers: Reals) -> Reals:
    """Estimate three sites' parts of one value, in steps, from its total and dithers in each round.

    Each candidate split is weighted by how well ⌊part + dither⌋ adds up to the totals. A total does
    not change if one site gains a whole step and another loses one, so small parts are preferred.
    """
    parts = np.linspace(-1, 1, 41)
    a, b, c = (np.floor(parts[:, None] + own).astype(np.float32) for own in dithers.T)
    rest = (totals.astype(np.float32) - a[:, None] - b).reshape(-1, len(totals))
    misses = (rest**2).sum(1)[:, None] - 2 * rest @ c.T + (c**2).sum(1)
    splits = np.stack(np.meshgrid(parts, parts, parts, indexing="ij")).reshape(3, -1)
    cost = misses.ravel() + ((splits / _TYPICAL_STEPS) ** 2).sum(0) / 2
    weights = np.exp(np.maximum(cost.min() - cost, -50))
    estimate: Reals = splits @ weights / weights.sum()
    return estimate


def public_dither(lab: Lab) -> Iterator[Finding]:
    """Repeat one model at 16 bits, on a grid coarser than the updates, and split the totals."""
    rows = {  # sites of unlike classes, so that there is a difference between them to be found
        name: replace(own, y=torch.full_like(own.y, number % lab.study.outputs))
        for number, (name, own) in enumerate(lab.dealt([2] * 3).items())
    }
    keys = {"aggregation": {"bits": 16}, "training": {"learning_rate": 0.001}}
    plan = lab.plan_of(rows, "masked", None, rounds=MANY_ROUNDS, **keys)

    def split(against: str, kind: type[Site]) -> Trial:
        with federation(plan, {}) as made:
            for name, own in rows.items():
                made.seat(name, own, kind=kind)
            fine = MOST_HALVINGS // 3  # the attacker is told the typical size of an update
            size = _head_in_steps(made, lab.initial_model, 1, fine)[2].std()
            coarse = max(0, fine - round(math.log2(max(size, 1) / _TYPICAL_STEPS)))
            later = range(2, 2 + _DITHER_ROUNDS)
            seen = [_head_in_steps(made, lab.initial_model, each, coarse) for each in later]
        totals, dithers, truths = map(np.array, zip(*seen, strict=True))
        parts = [_split(totals[:, n], dithers[:, :, n]) for n in range(totals.shape[1])]
        # Only a site's difference from the mean of all is more than the total tells.
        guess, truth = (v - v.mean(0) for v in (np.array(parts).T, truths.mean(0)))
        return Trial(against, correlation(*(torch.from_numpy(v).flatten() for v in (guess, truth))))

    yield Finding(
        "public-dither",
        "malicious coordinator",
        f"Split {_DITHER_ROUNDS} totals of 16-bit values by the dither that rounded each site's",
        "correlation of the estimate with each site's difference from the mean",
        0.8,
        split("a dither that follows from public values", _DithersPublicly),
        split("a dither from the operating system", Site),
    )
