"""A site's own rows: those that it trains on, and those that it holds out."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from secure_fed.data.read import read
from secure_fed.data.rows import Rows
from secure_fed.errors import InputError
from secure_fed.learning.trainer import seeded
from secure_fed.study.settings import Settings

MIN_ROWS = 10

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class SiteData:
    train: Rows
    held_out: Rows


def load_site_data(settings: Settings, name: str, path: Path) -> SiteData:
    rows = read(path, settings.data, "required")
    if len(rows) < MIN_ROWS:
        raise InputError(
            f"{path} has {len(rows)} rows, too few to train on; give at least {MIN_ROWS}, "
            "or leave this site out"
        )
    declared = settings.sites[name].rows
    if not declared / 2 <= len(rows) <= declared * 2:
        log.warning(
            "%s has %d rows, but sites.%s.rows declares %d", path, len(rows), name, declared
        )
    # Seeded even in a deployment: the split must be the same after a restart.
    order = torch.randperm(len(rows), generator=seeded(settings.seed, name, "held out"))
    held = torch.zeros(len(rows), dtype=torch.bool)
    held[order[: round(len(rows) * settings.evaluation.holdout)]] = True
    return SiteData(rows.take(~held), rows.take(held))
