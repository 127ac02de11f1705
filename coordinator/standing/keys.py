"""The keys of `serve.toml`. `docs/reference/node.md` explains each."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from secure_fed.consortium.settings import (
    AddressText,
    DatasetName,
    OwnPath,
    RunLimits,
    ServiceKeys,
    read_keys,
)
from secure_fed.errors import Problems
from secure_fed.study.keys.section import KeySection


class HeldDataset(KeySection):
    """A data set of the coordinator, which a study may name as its target or for evaluation."""

    path: OwnPath
    encoding: str | None = None
    private: bool = False  # a study must set `target.private`
    may_share: bool = False  # a study may set `target.share`


class ServeLimits(RunLimits):
    """A coordinator does little of a run's work, so by default it takes more runs at once."""

    runs_at_once: Annotated[int, Field(ge=1, le=64)] = 4
    hours: Annotated[float, Field(gt=0, le=10**5)] = 72.0
    spool_mb: Annotated[int, Field(ge=1)] = 4000


class ServeKeys(ServiceKeys):
    """The standing coordinator's settings, none of which a proposal can override."""

    listen: AddressText = "127.0.0.1:8443"
    console: AddressText = "127.0.0.1:8440"
    plugins: list[str] = Field(default=[])
    datasets: dict[DatasetName, HeldDataset] = Field(default={})
    limits: ServeLimits = ServeLimits()


def read_serve_keys(path: Path) -> ServeKeys:
    """Read and check the coordinator's file. Raises `InputError`, with a line for each problem."""
    keys, problems = read_keys(path, ServeKeys, "coordinator"), Problems()
    needed = [(f"datasets.{name}.path", each.path) for name, each in keys.datasets.items()]
    for key, file in (*needed, *(("weights", file) for file in keys.weights)):
        if not file.exists():
            problems.add(f"{path}: {key} is {file}, which does not exist; correct it")
    problems.raise_any()
    return keys
