"""Run tables of accuracy, and draw their plots. Finished runs are kept, so it resumes."""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.accuracy.cells import Cell
from benchmarks.accuracy.show import markdown, plot
from benchmarks.accuracy.tables import DATA_SETS, TABLES
from secure_fed.study.study import parse_overrides

# A batch's activations are large enough for glibc to map and unmap them at every step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(2 * 10**9)}


def cells_of(table, targets, scratch, arguments):
    """cells[row][seed][target]"""
    studies = {target: DATA_SETS[table.data](scratch / target, target) for target in targets}
    given = parse_overrides(arguments.set)
    return {
        name: [
            [
                Cell(
                    arguments.out / table.data / target,
                    study.replace(given | row.keys | {"method": row.method, "seed": seed}),
                    row.reference,
                )
                for target, study in studies.items()
            ]
            for seed in range(arguments.seeds or row.seeds)
        ]
        for name, row in table.rows.items()
        if not arguments.row or name.replace("`", "") in arguments.row
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--target", action="append", help="only these targets")
    parser.add_argument("--row", action="append", help="only the rows of these names")
    parser.add_argument("--seeds", type=int, help="for every row")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--workers", type=int, help="runs at a time; by default, one a core")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "out" / "accuracy")
    arguments = parser.parse_args()
    os.environ.update(KEEP_FREED_MEMORY)
    for title in arguments.tables:
        table = TABLES[title]
        targets = arguments.target or table.targets
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool,
        ):
            cells = cells_of(table, targets, Path(scratch), arguments)
            every = [cell for row in cells.values() for seed in row for cell in seed]
            list(pool.map(Cell.run, [cell for cell in every if cell.result() is None]))
        results = {
            name: [[cell.result() for cell in seed] for seed in row] for name, row in cells.items()
        }
        print(f"\n{title}\n\n{markdown(targets, results)}", flush=True)
        plot(targets, results).savefig(arguments.out / f"{title}.png", dpi=110)


if __name__ == "__main__":
    main()
