"""What training methods and analyses both declare: all that is known of one without running it.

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
from secure_fed.study.keys.settings import Evaluation, Settings
from secure_fed.tasks import DEFAULT_TASK


class Options(KeySection):
    """Subclass it for a method's own section of a study, with a typed attribute for each key."""


class DeclarationError(InputError):
    """A method disagrees with its own declaration, or that declaration with itself."""

    def __init__(self, method: str, problem: str = "") -> None:
        super().__init__(f"method {method}: {problem}" if problem else method)


def _nothing(_: object) -> tuple[()]:
    return ()


@dataclass(frozen=True)
class Declaration(ABC):
    """A study's `method`: a round's steps, a half for each role, and its rules for a study."""

    # The sections of a study that only this kind reads.
    sections: ClassVar[tuple[str, ...]]
    # The value of `data.scaled`: whether a table's values are scaled, or come in their own units.
    scales_values: ClassVar[bool]
    # The key of a site's policy that decides whether the study may run without DP.
    policy_key: ClassVar[Literal["training_without_dp", "min_cell"]]
    # The classes that its halves must subclass, as "module:Class".
    bases: ClassVar[tuple[str, str]]
    verb: ClassVar[str]  # as in "it can be trained here"

    name: str
    steps: Callable[[Terms], Sequence[Step]]
    site: type | str
    coordinator: type | str
    _: KW_ONLY
    title: str = ""  # for reports, if not the name
    options: type[Options] = Options
    section: str = ""  # the study's section for `options`, if not the name
    # Dotted keys of the study, and the defaults that they have under this method.
    defaults: Callable[[Draft], Mapping[str, Any]] = lambda draft: {}
    # What is wrong with a study for this method: each a cause, a semicolon and the fix.
    conflicts: Callable[[Draft], Iterable[str]] = _nothing
    # What it reveals beyond its sums' meanings, for `plan`, `audit` and the report.
    warnings: Callable[[Terms], Iterable[str]] = _nothing
    # What it will compute, in sentences for the page that a site signs.
    description: Callable[[Terms], Iterable[str]] = _nothing
    # With a `formula`: the further columns that it reads, and what each is for.
    other_columns: Callable[[Terms], Mapping[str, str]] = lambda terms: {}
    # Dotted keys that it never reads in this study, which the digest then leaves out.
    ignores: Callable[[Draft], Iterable[str]] = _nothing
    # Tensors that the shared model holds beside the extractor's and `head`.
    model_fields: Callable[[Terms], Sequence[Field]] = _nothing
    # For an analysis: the regression that it fits, whose tensors are then the shared model.
    formula: Callable[[Terms], Formula] | None = None
    tasks: Collection[str] = (DEFAULT_TASK,)
    supports_dp: bool = True
    # Each step sends just what `rows.total` or `rows.gradient` gave, at most cut up or reshaped.
    supports_shared_noise: bool = False
    needs_target: bool = False
    may_share_target: bool = False  # it honours `target.share`
    image_norm: Literal["hbin", "batch", "layer"] = "batch"  # the default `model.norm` for images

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
    def evaluation(self, asked: Evaluation) -> Evaluation:
        """Return the `[evaluation]` section that applies, given the study's own."""

    @abstractmethod
    def all_steps(self, terms: Terms, own: Sequence[Step]) -> list[Step]:
        """Return a round's steps, given those that `steps` declares."""

    @abstractmethod
    def does_the_work(self, step: str, main_step: str, *, is_sum: bool) -> bool:
        """Return whether a round counts as failed if this stage, which may be a sum, fails."""

    @abstractmethod
    def largest_results(self, plan_bytes: int) -> int:
        """Return the most bytes of result tables that the final model may carry."""

    @abstractmethod
    def subject(self, terms: Terms) -> str:
        """Return the name of what a site needs to be able to run."""

    @abstractmethod
    def work(self, terms: Terms, sites: str, rounds: str) -> str:
        """Return sentences on what the parties compute, given "3 sites" and "5 rounds"."""

    def adapts_in(self, terms: Terms) -> bool:
        """Return whether the coordinator adapts the head to the target after the last sum."""
        return False

    def can_start_from_a_model(self) -> bool:
        """Return whether `model.start_from` can give its first model."""
        return False

    def own_model(self, terms: Terms) -> list[Field]:
        """The shared model's tensors, apart from a network's."""
        fitted = terms.formula.fields(terms.data) if terms.formula else ()
        return [replace(each, part="model") for each in (*fitted, *self.model_fields(terms))]

    def half(self, role: Literal["site", "coordinator"]) -> Any:
        """The class for one role."""
        half = getattr(self, role)
        try:
            return resolve_name(half) if isinstance(half, str) else half
        except (ImportError, AttributeError, ValueError) as error:
            problem = f"its {role} {half!r} cannot be loaded ({error}); correct or reinstall it"
            raise DeclarationError(self.name, problem) from None
