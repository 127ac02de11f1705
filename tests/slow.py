"""Keep a few cases of a costly test in CI, and leave the others to `make test-slow`."""

import pytest


def slow_except(cases, *in_ci):
    """Return the cases for `parametrize`, each marked as slow unless it is one of `in_ci`.

    A case that is a tuple gives one value to each of several parameters.
    """
    cases = list(cases)
    assert all(case in cases for case in in_ci), "a case that is meant for CI does not exist"
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in in_ci else pytest.mark.slow,
        )
        for case in cases
    ]
