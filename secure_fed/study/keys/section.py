"""The base class and the value types of the sections of a study or a policy."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WrapValidator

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
# A path is kept as it is, since it may be of the subclass that holds a DataFrame.
_AS_GIVEN = WrapValidator(lambda value, check: value if isinstance(value, Path) else check(value))
LocalPath = Annotated[Path, Field(strict=False), _AS_GIVEN]
Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]


class KeySection(BaseModel):
    """A table of a TOML file: frozen, strictly typed, and with no unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
