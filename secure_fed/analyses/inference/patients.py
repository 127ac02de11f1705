"""Reduce a table that has a row for each visit to one row for each patient."""

import numpy as np
from numpy.typing import NDArray

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.data.rows import ArrayRows, Rows
from secure_fed.study.keys.data_keys import Data

Places = NDArray[np.intp]


def patient_of_each_row(rows: ArrayRows) -> Places:
    """Number the patients from 0. Without `data.patient`, each row is a patient."""
    if rows.patients is None:
        return np.arange(len(rows))
    return np.unique(rows.patients, return_inverse=True)[1]


def totals_by_patient(patients: Places, values: Floats) -> Floats:
    """Add up each patient's rows in each column."""
    return np.array([np.bincount(patients, own) for own in values.T], np.float64).T


def _least(patients: Places, *keys: Floats) -> Places:
    """Return the index of each patient's row with the least keys. Ties go to the earliest."""
    order = np.lexsort((*keys[::-1], patients))
    return order[np.unique(patients[order], return_index=True)[1]]


def by_patient(rows: ArrayRows, data: Data, *, last_row: bool = False) -> ArrayRows:
    """Return one row for each patient, with the columns of their first visit.

    The first visit is the row with the earliest time, and else the first in the file. In a
    survival study, follow-up ends at the patient's first event or, if there is none or with
    `last_row`, at their latest time. With two classes, a patient has the event if any row does.
    """
    if rows.patients is None:
        return rows
    patients, y = patient_of_each_row(rows), rows.y.astype(np.float64)
    first = outcome = _least(patients, *y.T[:1] if data.time else ())
    if data.time:
        times, is_censored = y[:, 0], (y[:, 1] == 0) * 1.0
        to_first_event = is_censored, np.where(is_censored, -times, times)
        outcome = _least(patients, *(-times, is_censored) if last_row else to_first_event)
    elif len(data.classes) == 2:
        outcome = _least(patients, -y)
    return Rows(rows.x[first], rows.y[outcome], patients=rows.patients[first], tally=rows.tally)


def as_their_patients(rows: ArrayRows, data: Data, *, last_row: bool = False) -> ArrayRows:
    """Return `by_patient`, with each patient's row repeated once for each of their visits.

    DP takes the mean of a patient's rows, which is then that one row.
    """
    if rows.patients is None:
        return rows
    own, places = by_patient(rows, data, last_row=last_row), patient_of_each_row(rows)
    return Rows(own.x[places], own.y[places], patients=rows.patients)
