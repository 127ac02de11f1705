"""What the sites' checks cost: in one large sum, and in a whole run on the digits.

Usage: python -m benchmarks.checking [METHOD ...]

All times are CPU times. In the run, each site replays for itself, as it does in a deployment.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.speed.meter import vectors
from benchmarks.studies import DATA, digits_study
from secure_fed import secure_sum, simulate
from secure_fed.audit.verify import audit
from secure_fed.clients.checker import Checker
from secure_fed.clients.site import Site
from secure_fed.coordinator import runner
from secure_fed.coordinator.last_sum import LastSum
from secure_fed.protocols import site_driver, tags
from secure_fed.runtime.replay import Replay
from secure_fed.runtime.shared_state import SharedState
from secure_fed.simulation import simulation
from secure_fed.transport import local

SITES, VALUES, REPEATS = 10, 11_200_000, 3
CHECKS = (
    *((Checker, name) for name in ("check_total", "broadcast", "final_model")),
    *((LastSum, name) for name in ("keep", "shown_with")),
    *((tags.Tagger, name) for name in ("add", "tag")),
    (Replay, "__init__"),
    (SharedState, "encoded"),
    (runner, "keep_target_step"),
)


def seconds_of_a_sum(inputs, *, checked):
    with ExitStack() as stack:
        if not checked:
            stack.enter_context(patch.object(site_driver, "TaggedVector", lambda *given: given[-1]))
            stack.enter_context(patch.object(local.LocalSum, "check"))
        started = time.process_time()
        secure_sum(inputs)
        return time.process_time() - started


class Stopwatch:
    """Adds up the time in some functions, counting one that another has called only once."""

    seconds, depth = 0.0, 0

    def around(self, function):
        @wraps(function)
        def timed(*arguments, **keywords):
            self.depth, started = self.depth + 1, time.process_time()
            try:
                return function(*arguments, **keywords)
            finally:
                self.depth -= 1
                self.seconds += (time.process_time() - started) * (not self.depth)

        return timed


def share_of_a_run(method):
    """The time in the checks over all other time. Two runs would differ by more than they cost."""
    torch.set_num_threads(1)
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        keys = {"method": method, "simulation.workers": 1}
        study = digits_study(Path(scratch), "mnistm").replace(keys)
        for owner, name in CHECKS:
            stack.enter_context(patch.object(owner, name, watch.around(getattr(owner, name))))
        stack.enter_context(patch.object(simulation, "Site", lambda *own, replay: Site(*own)))
        started = time.process_time()
        run = simulate(study, Path(scratch) / "run", progress=False)
        whole = time.process_time() - started
        steps = next(iter(audit(run.path).sites.values())).checks.target_steps
        longest = max((step.share for step in steps), default=0)
        return watch.seconds / (whole - watch.seconds), run.metrics["accuracy"], longest


def main():
    inputs = vectors(SITES, VALUES)
    pairs = [[seconds_of_a_sum(inputs, checked=on) for on in (False, True)] for _ in range(REPEATS)]
    plain, checked = map(min, zip(*pairs, strict=True))
    print("| Work | Checking adds |\n|---|---|")
    print(f"| A sum of {SITES} sites × 11.2M values ({plain:.2f} s) | {checked / plain - 1:.0%} |")
    for method in sys.argv[1:] if (DATA / "digits").is_dir() else ():
        share, accuracy, longest = share_of_a_run(method)
        about = f"accuracy {accuracy:.1%}, longest step on the target {longest:.2g}"
        print(f"| A digits run of `{method}` ({about}) | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
