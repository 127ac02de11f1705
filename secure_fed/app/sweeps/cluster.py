"""Run a sweep's cells on the user's Dask cluster."""

import logging
import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from distributed import Client, KilledWorker, as_completed

from secure_fed.app.sweeps.cells import WORKER_DIED, Cell, run_cell
from secure_fed.app.sweeps.digests import Digests, digests_of
from secure_fed.errors import InputError, SecureFedError
from secure_fed.study.study import Study

_CONNECT_SECONDS = 30

log = logging.getLogger("secure_fed")


@contextmanager
def _client(scheduler: str) -> Iterator[Any]:
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {scheduler} ({error}); check --scheduler"
        ) from None
    with client:
        if not client.nthreads():
            log.warning("the scheduler has no worker yet; waiting for one")
        yield client


def digests_on_cluster(study: Study, scheduler: str) -> Digests:
    """Return the digests of the data as a worker reads it. This machine may lack the files."""
    with _client(scheduler) as client:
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


def run_on_cluster(
    base: Study, cells: Sequence[Cell], digests: Digests, scheduler: str
) -> Generator[tuple[Cell, bytes | str], None, None]:
    """Yield each cell's outcome as it arrives. Dask gives a lost worker's cell to another."""
    with _client(scheduler) as client:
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
                outcome = WORKER_DIED
            except Exception as error:
                outcome = f"a worker could not run it ({error}); install this release on each"
            future.release()
            yield cell, outcome
