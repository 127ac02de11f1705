"""Run cells on Dask: on local processes, or on the user's cluster."""

import logging
import os
import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import dask.config
from distributed import Client, KilledWorker, LocalCluster, as_completed

from secure_fed.app.sweeps.cells import Cell, run_cell
from secure_fed.app.sweeps.digests import Digests, digests_of
from secure_fed.errors import InputError, SecureFedError
from secure_fed.study.study import Study

_CONNECT_SECONDS = 30
_CONFIG = {
    # A run holds the interpreter for long spells, and its memory is not Dask's to manage.
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.profile.enabled": False,
    # Dask's default hands freed memory back at once, and training then faults it in at every step.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}

log = logging.getLogger("secure_fed")


@contextmanager
def _client(scheduler: str | None, workers: int) -> Iterator[Any]:
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_CONFIG))
        where: Any = scheduler
        if scheduler is None:
            # With no host, Dask would pick an outward address, and listen on it.
            where = stack.enter_context(
                LocalCluster(
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                    n_workers=workers,
                    threads_per_worker=1,
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            client = Client(where, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler answers at {scheduler} ({error}); check --scheduler"
            ) from None
        stack.enter_context(client)
        if not client.nthreads():
            log.warning("the scheduler has no worker yet; waiting for one")
        yield client


def digests_on_cluster(study: Study, scheduler: str) -> Digests:
    """Return the digests of the data as a worker reads it. This machine may lack the files."""
    with _client(scheduler, 1) as client:
        future = client.submit(digests_of, study, key=f"digests-{secrets.token_hex(4)}")
        try:
            digests: Digests = future.result()
        except InputError as error:
            raise InputError(*(f"on a worker: {line}" for line in error.problems)) from None
        except Exception as error:
            raise SecureFedError(
                f"a worker could not read the data ({error!r}); check the cluster, and install "
                "this release on each worker"
            ) from None
        return digests


def run_cells(
    base: Study, cells: Sequence[Cell], digests: Digests, scheduler: str | None, workers: int | None
) -> Generator[tuple[Cell, bytes | str], None, None]:
    """Yield each cell's outcome as it arrives. Dask gives a lost worker's cell to another."""
    with _client(scheduler, min(workers or os.cpu_count() or 1, len(cells))) as client:
        batch = secrets.token_hex(4)
        waiting = {
            client.submit(run_cell, base, c, digests, key=f"{c.name}-{batch}"): c for c in cells
        }
        for future in as_completed(list(waiting), loop=client.loop):
            cell = waiting.pop(future)
            if future.cancelled():
                raise SecureFedError("the Dask scheduler was lost; repeat the command to go on")
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = "its worker died on every try; check that it has enough memory"
            except Exception as error:
                outcome = f"a worker could not run it ({error}); install this release on each"
            future.release()
            yield cell, outcome
