"""CPU time by party, and peak memory. It needs only NumPy, since Flower's venv imports it too."""

import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np


def vectors(sites, values):
    rng = np.random.default_rng(0)
    made = [rng.random(values, np.float32) for _ in range(sites)]
    for vector in made:
        vector -= 0.5
    return made


def peak_megabytes(process="self"):
    # Not getrusage, whose peak is inherited from the parent process.
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


class Meter:
    """Make it once the inputs exist. Time outside `site` is the coordinator's."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        self.stages, self.bytes_up, self.bytes_down, self.upload = defaultdict(float), 0, 0, 0
        self._memory, self._started = peak_megabytes(), time.process_time()
        self._wall = time.perf_counter()

    @contextmanager
    def site(self, stage):
        started = time.process_time()
        yield
        self.stages[stage] += time.process_time() - started

    def result(self, sites, values):
        total, at_sites = time.process_time() - self._started, sum(self.stages.values())
        return {
            "site": at_sites / sites,
            "stages": {stage: seconds / sites for stage, seconds in self.stages.items()},
            "coordinator": total - at_sites,
            "all": total,
            "wall": time.perf_counter() - self._wall,
            "upload": self.upload / values,
            "wire": (self.bytes_up + self.bytes_down) / 1e6,
            "memory": peak_megabytes() - self._memory,
        }
