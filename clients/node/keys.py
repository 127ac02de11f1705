"""The keys of `node.toml`. `docs/reference/node.md` explains each."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from secure_fed.clients.policy import load_policy, refuse_emptied
from secure_fed.consortium.settings import (
    AddressText,
    DatasetName,
    OwnPath,
    ServiceKeys,
    read_keys,
)
from secure_fed.errors import Problems
from secure_fed.study.keys.data_keys import FileLayout
from secure_fed.study.keys.section import KeySection, Positive


class SiteDataset(KeySection):
    """A data set that studies may name. Its name is also that of its budget."""

    path: OwnPath
    encoding: str | None = None
    layout: FileLayout = FileLayout()
    described_by: OwnPath | None = None  # a study whose [data] section the site vouches for
    capped: bool = True  # false lets it go without a cap, although other data sets have one


class Rule(KeySection):
    """The studies that the node may approve by itself. `rules.py` adds what no rule can waive."""

    name: DatasetName
    datasets: Annotated[list[DatasetName], Field(min_length=1)]
    max_epsilon: Positive
    analysts: list[str] | None = None
    methods: list[str] | None = None


class NodeKeys(ServiceKeys):
    """A node's settings, none of which a proposal can override."""

    coordinator: AddressText
    proxy: str | None = None
    policy: OwnPath | None = None
    console: AddressText = "127.0.0.1:8441"
    physical_batch_size: Annotated[int, Field(ge=1, le=65_536)] | None = None
    feature_cache_mb: Annotated[int, Field(ge=0, le=10**7)] = 1000
    datasets: Annotated[dict[DatasetName, SiteDataset], Field(min_length=1)]
    rules: list[Rule] = Field(default=[])

    @property
    def uncapped(self) -> tuple[str, ...]:
        """The data sets that need no cap."""
        return tuple(name for name, dataset in self.datasets.items() if not dataset.capped)


def read_node_keys(path: Path) -> NodeKeys:
    """Read and check a node's file. Raises `InputError`, with a line for each problem."""
    keys, problems = read_keys(path, NodeKeys, "node"), Problems()
    names: dict[Path, str] = {}
    for name, dataset in keys.datasets.items():
        if (first := names.setdefault(dataset.path.resolve(), name)) != name:
            problems.add(
                f"{path}: the data sets {first} and {name} have the same path, so its rows would "
                "have two budgets; remove one"
            )
    for rule in keys.rules:
        for name in sorted(set(rule.datasets) - set(keys.datasets)):
            problems.add(
                f"{path}: the rule {rule.name!r} names the data set {name}; add it under [datasets]"
            )
    with problems.gather():
        refuse_emptied(keys.policy)
        load_policy(keys.policy)
    problems.raise_any()
    return keys


def check_paths(keys: NodeKeys, path: Path) -> None:
    """Raise `InputError` if a file that the node will need does not exist."""
    problems = Problems()
    needed = [(f"datasets.{name}.path", each.path) for name, each in keys.datasets.items()]
    for key, file in (*needed, *(("weights", file) for file in keys.weights)):
        if not file.exists():
            problems.add(f"{path}: {key} is {file}, which does not exist; correct it")
    problems.raise_any()
