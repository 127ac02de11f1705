"""Keep a narrow model's linear algebra on one thread.

Its many small products are limited by memory, so further threads would only wait for one another,
and on a busy machine would slow the fit.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

_MANY_TERMS = 100  # a Hessian of this many gains from more threads


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def threads_for(terms: int) -> AbstractContextManager[object]:
    """Return a context in which BLAS uses the threads that suit a model with this many terms."""
    return nullcontext() if terms >= _MANY_TERMS else _libraries().limit(limits=1)
