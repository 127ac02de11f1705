"""Apply the rule for small cells to each guessed column, and to the label's classes."""

import math
from collections.abc import Sequence
from datetime import date
from itertools import compress

import numpy as np

from secure_fed.app.drafting import disclosure, people
from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.disclosure import CellRule, follows_site
from secure_fed.app.drafting.holders import Holders, place_finder
from secure_fed.app.drafting.kinds import Guess
from secure_fed.app.drafting.number_counts import Counts, Floats
from secure_fed.app.drafting.profile import Profile
from secure_fed.data import cells, dates
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Column
from secure_fed.study.keys.spelling import catch_all, is_catch_all, listing, normalise

_OF_THE_SITE = "it is the same, or nearly so, within each site, so it would split every sum by site"
_MUCH_OF_A_SITE = 0.25  # over this share of a site's people is never merged into another value
_HARDLY_ANY = 0.05  # a site with a value for at most this share of its people lacks the column


class _UnsafeError(Exception):
    """The column must be left out. The message gives the reason."""


def screen(
    guess: Guess, column: Profile, holders: Holders, rule: CellRule, choice: Choice
) -> Guess:
    """Narrow a column's range, merge its rare categories, or leave it out and say why.

    An analysis's sums set apart the rows that lack a number. Every method's sums set apart those
    that lack a category, since such rows are what the categories leave over.
    """
    if (found := guess.column) is None:
        return guess
    try:
        if found.categories is None:
            amounts = _amounts_of(found, column)
            held = holders.having_any(~np.isnan(amounts))
            _check_presence(held, holders, rule)
            found, remarks = _with_range(found, amounts, holders, rule, choice), list[str]()
        else:
            place_of = place_finder(found.categories)
            held = holders.having(lambda text: place_of(text) >= 0)
            _check_presence(held, holders, rule)
            found, remarks = _categories(found, column.name, holders, rule)
        if choice.is_analysis or found.categories:
            _check_gaps(held, holders, rule)
    except _UnsafeError as error:
        return Guess.left_out(column.name, str(error))
    if choice.method in ("glm", "cox") and (lacking := _lacking(held, holders)):
        remarks.append(
            f"a site that lacks {column.name!r} gives the model no rows{lacking}; remove the "
            "column from the study, or the site"
        )
    return Guess(found, (*guess.remarks, *remarks))


def _check_presence(held: Counts, holders: Holders, rule: CellRule) -> None:
    if not held.any():
        raise _UnsafeError("no site has a value in it")
    if few := rule.objection(held, holders.everyone):
        lacking = _lacking(held, holders) if held.sum() >= rule.people else ""
        raise _UnsafeError(f"{few} have a value in it{lacking}, so its sums would be theirs alone")


def _lacking(held: Counts, holders: Holders) -> str:
    """Return a parenthesis that names the files with hardly any value in a column, if any."""
    pairs = zip(holders.names, held <= _HARDLY_ANY * holders.everyone, strict=True)
    names = [name for name, is_empty in pairs if is_empty]
    return f" (it is empty, or nearly so, in {listing(names)})" if names else ""


def _check_gaps(held: Counts, holders: Holders, rule: CellRule) -> None:
    everyone = holders.everyone
    if (held <= _HARDLY_ANY * everyone).any() and rule.is_of_few_sites(everyone - held, everyone):
        raise _UnsafeError(
            f"one or two sites lack it{_lacking(held, holders)}, so the rows with a gap would be "
            "theirs alone"
        )


def _amounts_of(column: Column, profile: Profile) -> Floats:
    """Return the number, the day number, or NaN for each of the profile's `texts`."""
    missing = set(map(normalise, column.missing))
    if column.dates:
        are_read = (t in profile.present and normalise(t) not in missing for t in profile.texts)
        ways = (
            dates.readings(t) if r else {} for t, r in zip(profile.texts, are_read, strict=True)
        )
        return np.array([next(iter(days.values()), math.nan) for days in ways], np.float64)
    amounts = np.where(np.isin(profile.amounts, cells.numbers([*missing])), np.nan, profile.amounts)
    if column.fraction:
        amounts[["%" in text for text in profile.texts]] /= 100
    return amounts


def _with_range(
    column: Column, amounts: Floats, holders: Holders, rule: CellRule, choice: Choice
) -> Column:
    values, everyone = holders.values(amounts), holders.everyone
    distinct, counts = np.unique(np.concatenate(values), return_counts=True)
    usual = [np.unique(own, return_counts=True) for own in values if len(own)]
    modes = np.unique([own[times.argmax()] for own, times in usual])
    shares = np.mean([times.max() / times.sum() for _, times in usual])
    by_mode = np.array([[(own == mode).sum() for mode in modes] for own in values])
    extremes = holders.extremes(amounts, rule.tail)
    low, high = rule.span(*extremes, margin=0)
    is_constant = shares > 0.75 and follows_site(by_mode) and by_mode.sum() > 0.95 * counts.sum()
    if is_constant or (
        0 < high - low < math.inf and disclosure.amount_follows_site(values, low, high)
    ):
        raise _UnsafeError(_OF_THE_SITE)
    for common in {0.0, distinct[counts.argmax()], *(distinct if len(distinct) == 2 else ())}:
        others = holders.having_any(np.abs(amounts - common) > 0)
        if few := rule.objection(others, everyone):
            raise _UnsafeError(f"it has one value in all but {few}, so its sums would be theirs")
    if column.range:
        # An analysis clips nothing without DP, and its noise under DP grows with the range.
        span = rule.rounded_span if choice.is_analysis else rule.whole_span
        return column.model_copy(update={"range": span(*extremes)})
    first, last = date.fromordinal(int(low)), date.fromordinal(int(high))
    return column.model_copy(update={"dates": [date(first.year, 1, 1), date(last.year, 12, 31)]})


def _categories(
    column: Column, name: str, holders: Holders, rule: CellRule
) -> tuple[Column, list[str]]:
    values, everyone = column.categories or [], holders.everyone
    held = holders.by_category(values)
    if follows_site(held):
        raise _UnsafeError(f"{_OF_THE_SITE}; if they only spell it differently, make them agree")
    gaps = [
        value
        for value, own in zip(values, held.T, strict=True)
        if cells.is_gap_word(value) and rule.objection(own, everyone)
    ]
    is_kept = (held.sum(0) > 0) & np.array([value not in gaps for value in values])
    values, held = list(compress(values, is_kept)), held[:, is_kept]
    place_of = place_finder(values)
    objections = [rule.objection(own, everyone) for own in held.T]
    is_safe = [objection is None for objection in objections]
    few = " or ".join(sorted(set(filter(None, objections))))
    listed = [value for value, flag in zip(values, is_safe, strict=True) if flag]
    if few and listed:
        rest = holders.having(lambda text: (place := place_of(text)) >= 0 and not is_safe[place])
        is_enough = rule.objection(rest, everyone) is None
        is_much = (rest >= rule.people) & (rest > _MUCH_OF_A_SITE * held.sum(1))
        if is_much.any() and not is_enough:
            raise _UnsafeError(
                f"much of it in {listing(list(compress(holders.names, is_much)))} is values that "
                "the other sites lack; if they only spell it differently, make them agree"
            )
        if is_enough:
            listed.append(catch_all())
        else:
            listed = disclosure.merge_rare(values, held.sum(0), is_safe)
    if len(listed) < 2:
        raise _UnsafeError(
            f"at most one of its values is left without those that {few} have; if the sites only "
            "spell it differently, make them agree"
            if few
            else "it has one value, or none"
        )
    remarks = [
        f"in {name!r}, the values that {few} have are not listed, and count as {other!r}"
        for other in filter(is_catch_all, listed)
    ]
    remarks += [f"in {name!r}, {listing(gaps)} is read as missing"] * bool(gaps)
    keys = {"categories": listed, "missing": [*column.missing, *gaps]}
    return column.model_copy(update=keys), remarks


def screen_classes(
    classes: Sequence[str],
    name: str,
    holders: Holders,
    rule: CellRule,
    *,
    is_counted_only: bool,
    against_rest: str | None = None,
) -> tuple[list[str], list[str]]:
    """Return the classes with the rare ones merged, and remarks. Raise if merging is not enough.

    Args:
        is_counted_only: Whether the classes are only counted. A rare answer such as `yes` may then
            stay, since the published table hides its small cells.
        against_rest: The class that is set against all the others together, if any.
    """
    place_of, held = place_finder(classes), holders.by_category(classes)
    if rule.sites > 1 and ((held > 0).sum(1) < 2).all():
        raise InputError(
            f"the label {name!r} is the same within each site, so each class's sums would be a "
            "site's own; choose another label, or make the sites spell it alike"
        )
    rare = [each for each, own in zip(classes, held.T, strict=True) if own.sum() < rule.people]
    if against_rest:
        rest = holders.having(
            lambda text: place_of(text) >= 0 and classes[place_of(text)] != against_rest
        )
        rare = [each for each in rare if each == against_rest or rest.sum() < rule.people]
    if not rare or (is_counted_only and len(classes) == 2 and people.is_harmless(rare[0])):
        return list(classes), []
    places = set(map(place_of, rare))
    kept = [each for each in classes if each not in rare]
    if (
        against_rest
        or len(kept) < 2
        or holders.having(lambda text: place_of(text) in places).sum() < rule.people
    ):
        raise InputError(
            f"in the label {name!r}, fewer than {rule.people} patients have {listing(rare)}, and "
            "the study and its sums would single them out; correct it or merge it with another "
            "class in the files, add sites, or give a lower --min-cell"
        )
    remark = (
        f"in {name!r}, the classes that fewer than {rule.people} patients have are not listed, "
        f"and count as {catch_all()!r}"
    )
    return [*kept, catch_all()], [remark]
