"""The parts that a row can play in an analysis."""

from enum import IntFlag


class RowPart(IntFlag):
    """The part that a row plays in one analysis. Several together stand for any one of them."""

    OUTSIDE = 1  # of its `where`
    LEFT_OUT = 2  # for lack of a value
    IN_CURVES = 4  # left out of a Cox model, but counted in its curves
    LATER_VISIT = 8  # joined to the same patient's first row
    USED = 16
    UNUSED = OUTSIDE | LEFT_OUT
    COUNTED = IN_CURVES | LATER_VISIT | USED  # in the bins of a table or of a curve
    ANY = 31
