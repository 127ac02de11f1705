"""Run a sweep's cells in processes on this machine."""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import cloudpickle

from secure_fed.app.sweeps.cells import WORKER_DIED, Cell, run_cell
from secure_fed.app.sweeps.digests import Digests
from secure_fed.study.study import Study

_TRIES = 3
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def run_here(
    base: Study, cells: Sequence[Cell], digests: Digests, workers: int | None
) -> Generator[tuple[Cell, bytes | str], None, None]:
    """Yield each cell's outcome as it arrives. A lost worker's cell goes to another."""
    job = cloudpickle.dumps((run_cell, base, digests))  # a study may hold a notebook's classes
    waiting, deaths, most = deque(cells), Counter[Cell](), workers or os.cpu_count() or 1
    processes, busy, idle = list[BaseProcess](), dict[Connection, Cell](), list[Connection]()
    try:
        while waiting or busy:
            while waiting and len(busy) < most:
                link = idle.pop() if idle else _start(job, processes)
                busy[link] = waiting.popleft()
                with suppress(OSError):  # if it has died, that is noticed below
                    link.send(busy[link])
            ready = wait(list(busy))
            for link in [each for each in busy if each in ready]:
                cell = busy.pop(link)
                try:
                    outcome = link.recv()
                except (EOFError, OSError):
                    deaths[cell] += 1
                    if deaths[cell] < _TRIES:
                        waiting.append(cell)
                        continue
                    outcome = WORKER_DIED
                else:
                    idle.append(link)
                yield cell, outcome
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


def _start(job: bytes, processes: list[BaseProcess]) -> Connection:
    """Start a worker that computes on one thread, add it to `processes`, and return its link."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(theirs,))
    unset = [name for name in _THREAD_COUNTS if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))  # the libraries read them as they are imported
    try:
        process.start()
    finally:
        for name in unset:
            del os.environ[name]
    processes.append(process)
    theirs.close()
    with suppress(OSError):
        ours.send_bytes(job)
    return ours


def _work(link: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the sweep, which ends its workers
    threading.Thread(target=_end_with_the_sweep, daemon=True).start()
    run, base, digests = cloudpickle.loads(link.recv_bytes())
    while True:
        link.send(run(base, link.recv(), digests))


def _end_with_the_sweep() -> None:
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    sweep.join()
    os._exit(1)
