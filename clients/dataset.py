"""A site's own rows: those that it trains on, and those that it holds out."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.read import read
from secure_fed.data.rows import ArrayRows, pieces_of
from secure_fed.data.units import Units
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.runtime.readiness import is_reviewed, reviews_of

MIN_ROWS = 10  # an exact analysis needs no such limit, since it tests the pooled counts

log = logging.getLogger("secure_fed")


class SiteData(NamedTuple):
    """A site's rows as they were read."""

    train: ArrayRows
    held_out: ArrayRows


def load_site_data(
    plan: Plan, name: str | None, path: Path | str, show: Callable[[str, bool], None] | None = None
) -> SiteData:
    """Read a site's file, check it against the plan, and set the held-out rows aside.

    `show` gets each line of `Rows.account`, which is for the site's operator alone. With no `name`,
    the file is read as any site's would be.
    """
    rows = read(path, plan.data_of(name) if name else plan.source, "required", private=plan.private)
    if show:
        for line in rows.account():
            show(*line)
    meeting = " that meet where" if plan.source.where else ""
    any_size = plan.private and meeting  # a refusal would tell how many rows meet the condition
    if (
        len(rows) < MIN_ROWS
        and (plan.private or not plan.declaration.sends_results)
        and not any_size
    ):
        raise InputError(
            f"{path} has {len(rows)} rows{meeting}, too few to train on; give at least {MIN_ROWS}, "
            "or leave this site out"
        )
    found = Units.of(rows).count
    declared = plan.sites[name].rows if name else found
    if max(found, declared) > MIN_ROWS and not declared / 2 <= found <= declared * 2:
        text = "%s has %d %ss%s, but sites.%s.rows declares %d"
        log.warning(text, path, found, plan.unit, meeting, name, declared)
    for warning in plan.task.label_warnings(rows.y) if plan.data.scaled else ():  # as for a network
        log.warning("%s: %s", path, warning)
    if is_reviewed(plan):
        _review(plan, rows, path, show)
    held = _held_out(rows, plan.evaluation.holdout)
    if held.all() and not any_size:
        raise InputError(f"{path} has no row left to train on; lower evaluation.holdout")
    return SiteData(rows.take(~held), rows.take(held))


def _review(
    plan: Plan, rows: ArrayRows, path: Path | str, show: Callable[[str, bool], None] | None
) -> None:
    try:
        found = reviews_of(plan, rows)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for line, is_few in found:
        if show:
            show(line, is_few)
        elif is_few:
            log.warning("%s: %s", path, line)


def _held_out(rows: ArrayRows, share: float) -> NDArray[np.bool_]:
    """Choose the held-out rows by a hash of each row, or of its patient.

    The split is then the same after a restart, and adding a row moves no other, as DP requires.
    """
    if rows.patients is not None:
        return rows.patients % 2**48 < share * 2**48
    held, copies = np.zeros(len(rows), bool), Counter[bytes]()
    if share > 0:
        draws, inputs = [], (x for piece in pieces_of(rows.x, 1024) for x in piece)
        for x, y in zip(inputs, rows.listed_labels(), strict=True):
            content = hashlib.sha256(x.tobytes() + repr(y).encode()).digest()
            copies[content] += 1
            draw = hashlib.sha256(content + b"%d" % copies[content]).digest()
            draws.append(int.from_bytes(draw[:6], "big") < share * 2**48)
        held = np.array(draws, bool)
    return held
