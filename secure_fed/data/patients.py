"""Number the patients, for a study that takes the patient as its unit."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from secure_fed.data import cells
from secure_fed.data.formats.coded import CodedCells
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import normalise

NO_PATIENT = "names no patient; fill it in, or give the row an identifier of its own"


def patient_numbers(ids: Sequence[str], refusal: Callable[[int], InputError]) -> NDArray[np.int64]:
    """Return an int64 hash of each normalised identifier.

    If an identifier is missing, this raises the error that `refusal` makes from its index.
    """
    column, digests = CodedCells.of(ids), []
    for text in column.distinct:
        key = normalise(text)
        if key in cells.MISSING:
            raise refusal(ids.index(text))
        digest = hashlib.sha256(b"secure-fed patient\0" + key.encode(errors="replace")).digest()
        digests.append(digest[:8])
    return np.frombuffer(b"".join(digests), ">i8").astype(np.int64)[column.places]
