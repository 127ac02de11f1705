"""What the sections of a study or a policy are made of."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(ge=1e-9, le=1e9)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=1e-6, le=1 - 1e-6)]
Seconds = Annotated[float, Field(ge=0.1, le=10**7)]
Epsilon = Annotated[float, Field(gt=0, allow_inf_nan=True)]
Share = Annotated[float, Field(ge=0.001, le=0.3)]
BatchSize = Annotated[int, Field(ge=2, le=65_536)]
Epochs = Annotated[int, Field(ge=1, le=1000)]
Rows = Annotated[int, Field(ge=1, le=10**9)]
Plugin = Annotated[str, Field(min_length=1, max_length=500)]
LocalPath = Annotated[Path, Field(strict=False)]

_Value = TypeVar("_Value")


def added(default: _Value, **more: Any) -> _Value:
    """The default of a key that studies of format 1 lack. At that default it is in no digest."""
    field: _Value = Field(default=default, exclude_if=lambda value: value == default, **more)
    return field


class Section(BaseModel):
    """A table of a TOML file: frozen, strictly typed, and with no unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def as_keys(self) -> dict[str, Any]:
        """Every key's value, nested as in the file. Unlike a dump, it leaves none out."""
        return {name: _as_keys(value) for name, value in self}


def _as_keys(value: object) -> object:
    if isinstance(value, dict):
        return {name: _as_keys(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_as_keys(each) for each in value]
    return value.as_keys() if isinstance(value, Section) else value
