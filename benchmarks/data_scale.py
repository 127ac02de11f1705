"""Time against a table's rows, and peak memory against a folder's images: `init` and one round."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.parties import FORKS
from benchmarks.speed.meter import peak_megabytes
from secure_fed import Study, simulate
from secure_fed.app.drafting.draft import draft_study


def tables(folder, rows):
    rng = np.random.default_rng(0)
    for name in "abcd":
        y = rng.integers(2, size=rows // 4)
        table = np.column_stack([rng.normal(y[:, None], 2, (len(y), 10)), y])
        header = ",".join([*"abcdefghij", "label"])
        np.savetxt(folder / f"{name}.csv", table, "%.2f", ",", header=header, comments="")
    return [folder / f"{name}.csv" for name in "abcd"]


def images(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        (place := folder / "abcd"[number % 4] / str(number // 4 % 2)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(
            place / f"{number}.jpg"
        )
    return [folder / name for name in "abcd"]


def measure(folder, sites):
    torch.set_num_threads(1)
    started = time.process_time()
    draft_study(sites, None, None, folder / "study.toml")
    study = Study.load(folder / "study.toml", {"method": "fedavg", "rounds": 1})
    simulate(study, folder / "run", progress=False)
    return time.process_time() - started, peak_megabytes()


def main():
    for make, sizes in ((tables, (100_000, 1_000_000)), (images, (2000, 20_000))):
        found = []
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, FORKS) as pool:
                found.append(pool.submit(measure, Path(folder), make(Path(folder), size)).result())
            print(
                f"{make.__name__}, {size:,}: {found[-1][0]:.0f} s, {found[-1][1]:.0f} MB",
                flush=True,
            )
        seconds, memory = np.divide(found[1], found[0])
        print(f"Ten times as much: {seconds:.1f}× the time, {memory:.2f}× the memory")


if __name__ == "__main__":
    main()
