"""The bounds of updates at 16 bits, which follow the size of the sums that were opened.

At the plan's own bound, a 16-bit step would be larger than most updates. So the broadcast has a
part with one byte for each update of the step: how often to halve that bound. The coordinator
works it out from opened totals alone, and a site clips its update to the result. To refuse would
tell the coordinator how large one site's update is.
"""

import logging
import math
from collections.abc import Mapping, MutableMapping
from dataclasses import replace

import numpy as np

from secure_fed.plan.steps import EXTRACTOR, Step, Summand
from secure_fed.plan.terms import Terms
from secure_fed.protocols.errors import Code, OutOfBoundsError, ViolationError
from secure_fed.protocols.fixed_point import Floats, Layout, Segment, peak

GRID = "grid"  # the name of that part of the broadcast
MOST_HALVINGS = 32
_FIRST_BOUND = 32  # learning rates, until a total has been opened

log = logging.getLogger("secure_fed")


def updates_of(step: Step, bits: int) -> list[Summand]:
    """Return the summands that travel in 16 bits. All other kinds keep 32."""
    return [s for s in (*step.sums, *step.group_sums) if bits == 16 and s.kind == "update"]


def on_grid(
    segments: tuple[Segment, ...], updates: list[Summand], grid: bytes | None
) -> list[Segment]:
    """Return one sum's segments. Raise `ViolationError` if the broadcast's grid is invalid."""
    if grid is None:
        grid = bytes(len(updates))
    elif not updates or len(grid) != len(updates) or max(grid) > MOST_HALVINGS:
        raise ViolationError(Code.BAD_BROADCAST, "the broadcast's grid is not the step's")
    halvings = {update.name: count for update, count in zip(updates, grid, strict=True)}
    return [
        replace(s, bits=16, bound=s.bound / 2 ** halvings[s.name]) if s.name in halvings else s
        for s in segments
    ]


def clipped(values: Mapping[str, Floats], step: Step, layout: Layout) -> dict[str, Floats]:
    """Clip a site's values to this sum's bounds. Raise `OutOfBoundsError` past the plan's."""
    fitted, bounds = dict(values), {update.name: update.bound for update in updates_of(step, 16)}
    for segment in layout.segments:
        name = segment.name
        if segment.bits == 16 and not (largest := peak(values[name])) <= segment.bound:
            if not largest <= bounds[name]:
                raise OutOfBoundsError(name, bounds[name], finite=math.isfinite(largest))
            log.info("%s is clipped to this round's 16-bit bound, ±%g", name, segment.bound)
            fitted[name] = np.clip(values[name].astype(np.float64), -segment.bound, segment.bound)
    return fitted


def choose_grid(terms: Terms, step: Step, needed: Mapping[str, float]) -> bytes:
    """Return the grid with the tightest bounds that leave the room which `needed` records."""

    def halvings(update: Summand) -> int:
        rate = terms.training.learning_rate
        if not update.name.startswith(EXTRACTOR):
            rate *= terms.training.head_rate_factor
        least = needed.get(f"{step.name}/{update.name}", _FIRST_BOUND * rate)
        return min(max(math.floor(math.log2(update.bound / least)), 0), MOST_HALVINGS)

    return bytes(map(halvings, updates_of(step, terms.aggregation.bits)))


def note_totals(
    step: Step,
    bits: int,
    totals: Mapping[str, Floats],
    sites: int,
    needed: MutableMapping[str, float],
) -> None:
    """Record in `needed` how large one site's next updates may be, if `sites` gave these totals.

    Unrelated updates add up to √n times one, and a single site may make up a whole total. A bound
    that clips is outgrown within a round, and none shrinks below a quarter.
    """
    room = max(2, 8 / math.sqrt(sites))
    for update in updates_of(step, bits):
        if update.name in totals and (largest := peak(totals[update.name])):
            key = f"{step.name}/{update.name}"
            needed[key] = max(room * largest, needed.get(key, 0) / 4)
