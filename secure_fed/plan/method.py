"""A method's declaration: all that is known of it without running it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pkgutil import resolve_name
from typing import Any, Literal

from secure_fed.errors import InputError
from secure_fed.plan.formula import Formula
from secure_fed.plan.steps import Field, Step
from secure_fed.plan.terms import Terms
from secure_fed.study.keys.draft import Draft
from secure_fed.study.keys.section import Section


class Options(Section):
    """Subclass it for a method's own section of a study, with a typed attribute for each key."""


class DeclarationError(InputError):
    """A method disagrees with its own declaration, or that declaration with itself."""

    def __init__(self, method: str, problem: str = "") -> None:
        super().__init__(f"method {method}: {problem}" if problem else method)


def _nothing(_: object) -> tuple[()]:
    return ()


@dataclass(frozen=True)
class Method:
    """A method is this declaration and two halves. `register_method` makes it a study's to name.

    `steps` gives a round's sums, in order, from the study's terms alone. `site` is a subclass of
    `SiteMethod`, and `coordinator` of `CoordinatorMethod`. Give them as "module:Class" if `plan`
    is to run without loading them, and torch with them.

    With `network=False` they subclass `SiteHalf` and `CoordinatorHalf` instead. The method then
    gets a table's values in their own units, no row is held out, and the shared model is its
    `formula`'s tensors and its `model_fields`, of which there may be none.
    """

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
    network: bool = True
    # With no network: the regression that it fits, whose tensors are then the shared model.
    formula: Callable[[Terms], Formula] | None = None
    tasks: Sequence[str] = ("classification",)
    supports_dp: bool = True
    can_continue: bool = True  # it builds on its first model, so `model.start_from` can give that
    # Each step sends just what `rows.total` or `rows.gradient` gave, at most cut up or reshaped.
    supports_shared_noise: bool = False
    needs_target: bool = False
    # Whether the head is adapted to a target after the last sum, where `target.adapt` does not
    # say. It is asked only about classes, on the frozen features of images or tensors.
    adapts: Callable[[Terms], bool] = lambda terms: False
    may_share_target: bool = False  # it honours `target.share`
    image_norm: Literal["hbin", "batch", "layer"] = "batch"  # the default `model.norm` for images

    @property
    def options_key(self) -> str:
        """The name of its section in a study."""
        return self.section or self.name

    def adapts_in(self, terms: Terms) -> bool:
        """Whether the coordinator adapts the head to the target after the last sum."""
        if terms.target is None or terms.target.adapt is not None:
            return bool(terms.target and terms.target.adapt)
        # A table's classes overlap, so its rows do not show where one ends.
        suits = terms.data.kind != "table" and terms.data.task == "classification"
        return suits and terms.model.freeze == "all" and self.adapts(terms)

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
