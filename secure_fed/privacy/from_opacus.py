"""Import Opacus's per-sample gradients without letting it configure logging."""

import logging

# Opacus calls logging.basicConfig as it loads, which would print each of our lines twice and
# break a JSON log. That call does nothing while the root logger has a handler.
_GUARD = logging.NullHandler()
logging.root.addHandler(_GUARD)
try:
    from opacus.grad_sample import GradSampleModule
finally:
    logging.root.removeHandler(_GUARD)

__all__ = ["GradSampleModule"]
