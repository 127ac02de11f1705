"""Apply the SPSS, Stata and SAS formats that mark a number as a date, duration or percentage."""

import datetime
import re
from collections.abc import Callable
from functools import partial

from secure_fed.data.formats.source import percent_text, text_of

_DAY = 86_400  # seconds
_ORIGINS = {"SPSS": datetime.datetime(1582, 10, 14), "SAS": datetime.datetime(1960, 1, 1)}
_ORIGINS["Stata"] = _ORIGINS["SAS"]

# For each program: the formats, whether they show a moment or a length of time, and the seconds
# in one unit of the stored number.
_FORMATS: dict[str, list[tuple[str, bool, float]]] = {
    "SPSS": [
        (r"([AEJS]?DATE|DATETIME|YMDHMS|MOYR|QYR|WKYR)[\d.]*", True, 1),
        (r"[DM]?TIME[\d.]*", False, 1),
    ],
    "SAS": [
        (r"(DATETIME|DATEAMPM|MDYAMPM|(E|B|IS)8601D[TNZX]|DTDATE|NLDATM\w*?)[\d.]*", True, 1),
        (r"(TIME|HHMM|MMSS|HOUR|TOD|TIMEAMPM|(E|B|IS)8601TM)[\d.]*", False, 1),
        (
            r"(DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQ)[BCDNPS]?|(WEEK|WORD)DAT[EX]|MONYY|YYMON"
            r"|JULIAN|(E|B|IS)8601DA|NLDATE\w*?|EURDF(DD|DE|MY|WDX|WKX))[\d.]*",
            True,
            _DAY,
        ),
    ],
    "Stata": [
        (r"%-?t[cC][+_]?[Hh][HhMmSsAaPp:._]*", False, 1e-3),
        (r"%-?t[cC].*", True, 1e-3),
        (r"%-?t?d.*", True, _DAY),
    ],
}
_MONTHS_IN = {"m": 1, "q": 3, "h": 6}  # Stata also counts months, quarters and half years


def shown_as(program: str, format_: str) -> Callable[[float], str] | None:
    """Return a function that writes a number in this format, or None if the format is plain."""
    for pattern, is_moment, seconds in _FORMATS[program]:
        if re.fullmatch(pattern, format_):
            origin = _ORIGINS[program] if is_moment else datetime.timedelta()
            return _guarded(lambda v: origin + datetime.timedelta(seconds=v * seconds))  # noqa: B023
    if program == "Stata" and (match := re.match(r"%-?t([mqhw])", format_)):
        return _guarded(partial(_period, match[1]))
    if program == "SAS" and format_.startswith("PERCENT"):
        return percent_text
    if program == "SPSS" and format_.startswith("PCT"):  # SPSS stores 45 for 45%
        return lambda value: f"{value}%"
    if match := re.fullmatch(r"[NZ](\d{1,2})(\.0?)?|%0(\d{1,2})\.0f", format_):
        width = int(match[1] or match[3])
        return lambda value: f"{value:0{width}.0f}" if value % 1 == 0 else str(value)
    return None


def _period(unit: str, value: float) -> datetime.date:
    """Return the first day of one of Stata's weeks, months, quarters or half years."""
    number = int(value)
    if unit == "w":
        return datetime.date(1960 + number // 52, 1, 1) + datetime.timedelta(weeks=number % 52)
    years, month = divmod(number * _MONTHS_IN[unit], 12)
    return datetime.date(1960 + years, month + 1, 1)


def _guarded(convert: Callable[[float], object]) -> Callable[[float], str]:
    def text(value: float) -> str:
        try:
            return text_of(convert(value))
        except (OverflowError, ValueError):  # it is outside the calendar, so it stays a number
            return str(value)

    return text
