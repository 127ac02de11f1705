"""Ranges for a later study, from the sums and from no one site's rows."""

import math
from datetime import date

import tomlkit

from secure_fed.methods import Listing, Result, Section
from secure_fed.study.keys.data_keys import Data

FILE = "columns.toml"

_MARGIN = 0.2  # of the span, at each end


def rounded_range(low: float, high: float, declared: tuple[float, float]) -> tuple[float, float]:
    """Widen and round a range so that it quotes no row, but not past 0 or a declared end."""
    margin = _MARGIN * (high - low)
    unit = 10.0 ** math.floor(math.log10(2 * margin))
    start, end = math.floor((low - margin) / unit), math.ceil((high + margin) / unit)
    start, end = max(start, 0) if low >= 0 else start, min(end, 0) if high <= 0 else end
    first, last = float(f"{start * unit:.12g}"), float(f"{end * unit:.12g}")
    return (
        max(first, declared[0]) if low >= declared[0] else first,
        min(last, declared[1]) if high <= declared[1] else last,
    )


def as_date(day: float) -> date:
    """Return the date that is nearest to a day's ordinal number."""
    return date.fromordinal(min(max(round(day), 1), date.max.toordinal()))


def listing_of(data: Data, ranges: dict[str, tuple[float, float]]) -> list[Result]:
    """Return the study's `[data.columns]`, with these ranges in place of its own."""
    lines = ["[data.columns]"]
    for name, column in data.columns.items():
        keys = tomlkit.inline_table()
        keys.update(column.model_dump(exclude_defaults=True))
        if name in ranges and column.dates:
            keys["dates"] = [as_date(ranges[name][0] - 0.5), as_date(ranges[name][1] + 0.5)]
        elif name in ranges:
            keys["range"] = list(ranges[name])
        lines.append(f"{tomlkit.key(name).as_string()} = {keys.as_string()}")
    text = (
        f"These ranges come from the sums, and hold nearly all rows. Paste {FILE} into a later "
        "study, or give this run's folder to secure-fed init as --ranges."
    )
    return [Section("Ranges for a later study", [text]), Listing("\n".join(lines) + "\n", FILE)]
