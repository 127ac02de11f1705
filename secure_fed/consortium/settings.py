"""The keys that `node.toml` and `serve.toml` have in common, and the reader of both files."""

import os
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic_core import PydanticCustomError

from secure_fed.consortium.calls import MAX_RUNS
from secure_fed.consortium.proposals import SHORT
from secure_fed.errors import InputError
from secure_fed.study.checks import SITE_NAME, explain
from secure_fed.study.keys.section import KeySection
from secure_fed.study.toml_file import read_toml
from secure_fed.transport.rpc.route import Address


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.normpath((info.context or Path()) / path.expanduser()))


def _address(text: str) -> str:
    try:
        Address.parse(text)
    except ValueError:
        raise PydanticCustomError("address", "write HOST:PORT, and nothing more") from None
    return text


def _name(text: str) -> str:
    if not SITE_NAME.fullmatch(text):
        raise PydanticCustomError("name", "use up to 64 letters, digits, spaces, dots and hyphens")
    return text


OwnPath = Annotated[Path, Field(strict=False), AfterValidator(_beside_the_file)]
AddressText = Annotated[str, AfterValidator(_address)]
DatasetName = Annotated[str, AfterValidator(_name)]
ConsoleUrl = Annotated[str, Field(pattern=r"^https://[A-Za-z0-9.-]+(:\d+)?/?$")]


class RunLimits(KeySection):
    """What one run may take of this machine, and how many may run together."""

    runs_at_once: Annotated[int, Field(ge=1, le=MAX_RUNS)] = 2
    hours: Annotated[float, Field(gt=0, le=10**5)] = 24.0
    memory_gb: Annotated[float, Field(gt=0, le=10**5)] = 8.0


class ServiceKeys(KeySection):
    """The keys of both standing services. Relative paths start at the file's folder."""

    model_config = ConfigDict(validate_default=True)

    identity: OwnPath = Path("identity")
    consortium: OwnPath = Path("consortium.toml")
    state: OwnPath = Path("state")
    console_url: ConsoleUrl | None = None  # of a reverse proxy in front of the console
    weights: list[OwnPath] = Field(default=[])
    device: Literal["auto", "cpu", "cuda"] | None = None
    precision: Literal["frozen", "full", "mixed", "auto"] | None = None
    limits: RunLimits = RunLimits()

    def folder_of(self, proposal: str) -> Path:
        """Return the folder that holds a proposal's study, its plan in words, and its run."""
        return self.state / "studies" / proposal[:SHORT]


_Keys = TypeVar("_Keys", bound=ServiceKeys)


def read_keys(path: Path, kind: type[_Keys], what: str) -> _Keys:
    """Read a service's file, or raise `InputError` with a line for each problem."""
    document = read_toml(path, what)
    try:
        return kind.model_validate(document, context=path.absolute().parent)
    except ValidationError as error:
        lines = []
        for details in error.errors():
            key = ".".join(map(str, details["loc"]))
            if details["type"] == "missing":
                lines.append(f"{path}: {key} is missing; add it")
            elif key == "proxy":  # it may hold a password
                lines.append(f"{path}: proxy should be text, such as HOST:PORT")
            else:
                lines.append(f"{path}: {explain(details, kind, what)}")
        raise InputError(*lines) from None


def state_folder(path: Path) -> Path:
    """Return the `state` folder of either kind of service, whatever its other keys are."""
    state = read_toml(path, "node's or coordinator's settings").get("state", "state")
    if not isinstance(state, str):
        raise InputError(f"{path}: state should be a folder's path; correct it")
    return path.parent / Path(state).expanduser()
