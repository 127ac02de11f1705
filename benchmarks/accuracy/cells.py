"""One run of a table. Its result is kept under a hash of all that decides it."""

import hashlib
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.accuracy.references import Reference
from secure_fed import Study, simulate
from secure_fed.storage import write_json


@dataclass(frozen=True)
class Cell:
    folder: Path
    study: Study
    reference: str | None

    @property
    def path(self):
        keys = self.study.compiled.plan.agreed | {"precision": self.study["precision"]}
        digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()
        return self.folder / f"{self.reference or 'product'}-{digest[:16]}.json"

    def result(self):
        return json.loads(self.path.read_text()) if self.path.exists() else None

    def run(self):
        if self.path.exists():
            return
        torch.set_num_threads(1)
        started, undone = time.perf_counter(), 0
        if self.reference:
            accuracy = Reference(self.study.compiled.plan).accuracy(self.reference)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                metrics = simulate(self.study, scratch, progress=False).metrics
            accuracy = metrics["accuracy"]
            undone = sum("target_step_undone" in entry["notes"] for entry in metrics["rounds"])
        seconds = time.perf_counter() - started
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.path, {"accuracy": 100 * accuracy, "undone": undone, "seconds": seconds})
