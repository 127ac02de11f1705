"""Do one run of a sweep. A worker needs the study's data files, but not the sweep's folder."""

import io
import logging
import math
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from secure_fed.app.runs import simulate
from secure_fed.app.sweeps.digests import Digests, changed_since
from secure_fed.coordinator.metrics import METRICS_FILE
from secure_fed.errors import InputError, SecureFedError
from secure_fed.plan.registry import find_method
from secure_fed.study.study import Study, at_epsilon

OWN, SHARED = NOISES = "own", "shared"
WORKER_DIED = "its worker died on every try; check that it has enough memory"


@dataclass(frozen=True)
class Cell:
    """The settings of one run in a sweep's grid."""

    method: str
    epsilon: float
    seed: int
    noise: str = OWN

    @property
    def name(self) -> str:
        method = self.method if self.noise == OWN else f"{self.method}-{self.noise}"
        return f"{method}-epsilon-{self.epsilon:.12g}-seed-{self.seed}"

    def study(self, base: Study) -> Study:
        keys = {"method": self.method, "seed": self.seed, "privacy.noise": self.noise}
        if base.compiled.members:  # the study's own `method` is the default for its analyses
            del keys["method"]
        return at_epsilon(base, self.epsilon, keys)


def noises_of(method: str, epsilon: float, wanted: Sequence[str]) -> Sequence[str]:
    """Return the kinds of noise to try. Only a method that can share noise, under DP, has two."""
    can_share = (
        epsilon < math.inf and SHARED in wanted and find_method(method).supports_shared_noise
    )
    return wanted if can_share else [OWN]


def _simulate(study: Study, folder: Path) -> None:
    """Run a study. That an analysis has no result at some ε is a finding, and no failure."""
    try:
        simulate(study, folder, progress=False)
    except InputError:
        if not (study.compiled.method.sends_results and (folder / METRICS_FILE).exists()):
            raise


def run_cell(base: Study, cell: Cell, digests: Digests) -> bytes | str:
    """Run a cell from the start, and return its folder as a ZIP file, or the reason it failed."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            study = cell.study(base)
            _simulate(study, folder)
            if changed := changed_since(digests, study):
                return (
                    f"its worker read other data for {', '.join(changed)} than the sweep began "
                    "with; restore it, and give every worker the same files"
                )
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w") as archive:
                for path in folder.rglob("*"):
                    archive.write(path, path.relative_to(folder))
            return packed.getvalue()
    except SecureFedError as error:
        return str(error)
    except Exception as error:  # One run's failure must not stop the others.
        logging.getLogger("secure_fed").debug("%s failed", cell.name, exc_info=True)
        return f"{type(error).__name__}: {error}"
