"""Choose the counts to leave unpublished: the small ones, and enough others to hide them."""

import numpy as np

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.small_cells import is_small


def hidden_groups(rows: Floats, least: int) -> Mask:
    """Return, for each heading, whether to hide its size and so all of its figures.

    `rows` has the size of the cohort and then, if there are several groups, the size of each.
    """
    if is_small(rows[0], least):
        return np.ones(len(rows), bool)
    groups = rows[None, 1:]
    return np.insert(_covered(groups, is_small(rows[1:], least), least), 0, False)


def hidden_cells(table: Floats, least: int) -> Mask:
    """Return which counts of (headings, categories) to hide. A line sums to its heading's size.

    A category that has a small cell is hidden in every group, with enough other categories that
    no group's hidden total is small. The hidden cells are then a block whose margins are each 0
    or at least `least`, so the margins leave each cell a range of that width.
    """
    groups = hidden_groups(table.sum(1), least)
    # Subtraction gives the hidden groups' combined line, so that is protected like a shown one.
    lines = np.vstack([table[~groups], table[1:][groups[1:]].sum(0)])
    overall = _covered(table[:1], is_small(table[0], least), least)
    in_groups = _covered(lines, overall | is_small(lines, least).any(0), least)
    return np.asarray(np.vstack([overall, *[in_groups] * len(table[1:])]) | groups[:, None])


def _covered(lines: Floats, hidden: Mask, least: int) -> Mask:
    """Hide further columns, the smallest first, until no line's hidden total is small."""
    hidden = hidden.copy()
    while (short := is_small(lines[:, hidden].sum(1), least)).any():
        helpful = np.flatnonzero(~hidden & (lines[short] > 0).any(0))
        if not len(helpful):
            return np.ones_like(hidden)
        hidden[helpful[lines[:, helpful].sum(0).argmin()]] = True
    return hidden


def hidden_moments(counts: Floats, is_thin: Mask, varies: Mask, groups: Mask, least: int) -> Mask:
    """Return, for each heading, whether to hide a number's mean, deviation and quartiles.

    `is_thin` marks the headings in which nearly all patients share a value or two, and `groups`
    those that are hidden altogether. The overall figures give those of the hidden groups
    together. So a large group whose values vary is hidden with them, or else the overall ones are.
    """
    is_exposed = (is_thin | is_small(counts, least)) & (counts > 0)
    hidden, covers = is_exposed | groups, (counts >= least) & varies & ~is_thin
    covers[0] = False
    if hidden[0]:
        return np.ones_like(hidden)
    if is_exposed.any() and not (covers & hidden).any():
        hidden[np.where(covers, counts, np.inf).argmin()] = True
    return np.asarray(hidden)
