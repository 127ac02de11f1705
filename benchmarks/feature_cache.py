"""Let each image or text pass a frozen encoder once in a whole benchmark, not once in each run."""

from contextlib import contextmanager
from unittest.mock import patch

from secure_fed.learning.extractor import Extractor
from secure_fed.learning.feature_store import keeping_features

MOST_BYTES = 10**10


@contextmanager
def cached_features(path):
    """While it lasts, all parties keep their features in this file, as a node keeps its own."""
    prepare = Extractor.prepare

    def as_if_own(extractor, x):
        return extractor.prepare_own(x) if extractor._encoding and len(x) else prepare(extractor, x)

    path.parent.mkdir(parents=True, exist_ok=True)
    with keeping_features(path, MOST_BYTES, "all"), patch.object(Extractor, "prepare", as_if_own):
        yield
