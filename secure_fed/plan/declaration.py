"""The base class of training methods and analyses: what is known of one without running it.

`plan/method.py` and `plan/analysis.py` hold the two kinds. Wherever they differ, other code asks
the declaration.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

from secure_fed.errors import InputError
from secure_fed.plan.formula import Formula
from secure_fed.plan.steps import Field, Step
from secure_fed.plan.terms import Terms
from secure_fed.study.keys.draft import Draft
from secure_fed.study.keys.section import KeySection
from secure_fed.study.keys.settings import Settings
from secure_fed.tasks import DEFAULT_TASK


class Options(KeySection):
    """The base class of a method's own section of a study.

    Give the subclass a typed attribute for each key, with any default. It is a frozen pydantic
    model, so a study is refused if it has an unknown key there, or a value of the wrong type.
    """


class DeclarationError(InputError):
    """A method's code disagrees with its declaration, or the declaration is inconsistent."""

    def __init__(self, method: str, problem: str = "") -> None:
        super().__init__(f"method {method}: {problem}" if problem else method)


def _nothing(_: object) -> tuple[()]:
    return ()


@dataclass(frozen=True)
class Declaration(ABC):
    """What a study's `method` key names. The docstring of `Method` explains each field."""

    sections: ClassVar[tuple[str, ...]]  # the sections of a study that only this kind reads
    scales_values: ClassVar[bool]  # False if a table's values are read in their own units
    holds_out_rows: ClassVar[bool]  # False if `evaluation.holdout` does not apply
    sends_results: ClassVar[bool]  # True if result tables go to the sites with the final model
    # This key of a site's policy decides whether the study may run without DP.
    policy_key: ClassVar[Literal["training_without_dp", "min_cell"]]
    verb: ClassVar[str]  # as in "it can be trained here"
    can_continue = False  # `Method` makes this an argument

    name: str
    steps: Callable[[Terms], Sequence[Step]]
    site: type | str
    coordinator: type | str
    _: KW_ONLY
    title: str = ""
    options: type[Options] = Options
    section: str = ""
    defaults: Callable[[Draft], Mapping[str, Any]] = lambda draft: {}
    conflicts: Callable[[Draft], Iterable[str]] = _nothing
    warnings: Callable[[Terms], Iterable[str]] = _nothing
    description: Callable[[Terms], Iterable[str]] = _nothing
    other_columns: Callable[[Terms], Mapping[str, str]] = lambda terms: {}
    ignores: Callable[[Draft], Iterable[str]] = _nothing
    model_fields: Callable[[Terms], Sequence[Field]] = _nothing
    formula: Callable[[Terms], Formula] | None = None
    tasks: Collection[str] = (DEFAULT_TASK,)
    replayed: bool = False
    supports_dp: bool = True
    supports_shared_noise: bool = False
    needs_target: bool = False
    may_share_target: bool = False
    image_norm: Literal["hbin", "batch", "layer"] = "batch"

    @property
    def options_key(self) -> str:
        """The name of its section in a study."""
        return self.section or self.name

    @abstractmethod
    def study_conflicts(self, settings: Settings) -> Iterator[str]:
        """Yield what is wrong with a study for any declaration of this kind."""

    @abstractmethod
    def unused_keys(self, settings: Settings, *, is_built_in: bool) -> Iterator[str]:
        """Yield the dotted keys, and the sections, that this kind never reads in this study."""

    @abstractmethod
    def all_steps(self, terms: Terms, own: Sequence[Step]) -> list[Step]:
        """Return a round's steps, given those that `steps` declares."""

    @abstractmethod
    def does_the_work(self, step: str, main_step: str, *, is_sum: bool) -> bool:
        """Return whether a round counts as failed if this stage, which may be a sum, fails."""

    @abstractmethod
    def subject(self, terms: Terms) -> str:
        """Return the name of what a site needs to be able to run."""

    @abstractmethod
    def work(self, terms: Terms, sites: str, rounds: str) -> str:
        """Return sentences on what the parties compute, given "3 sites" and "5 rounds"."""

    def adapts_in(self, terms: Terms) -> bool:
        """Return whether the coordinator adapts the head to the target after the last sum."""
        return False

    def own_model(self, terms: Terms) -> list[Field]:
        """Return the shared model's tensors, apart from those of a network."""
        fitted = terms.formula.fields(terms.data) if terms.formula else ()
        return [replace(each, part="model") for each in (*fitted, *self.model_fields(terms))]

    def half(self, role: Literal["site", "coordinator"]) -> Any:
        """Return the class that plays this role, and import it if it was given by name."""
        half = getattr(self, role)
        try:
            return resolve_name(half) if isinstance(half, str) else half
        except (ImportError, AttributeError, ValueError) as error:
            problem = f"its {role} {half!r} cannot be loaded ({error}); correct or reinstall it"
            raise DeclarationError(self.name, problem) from None
