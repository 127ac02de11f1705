"""Work out, from the values in the sites' masks, which classes there are and how each is marked."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secure_fed.data.masks import WHITE, MaskValue, StoredMask
from secure_fed.errors import InputError
from secure_fed.tasks.base import UNLABELLED
from secure_fed.tasks.segmentation import MAX_MASK_CLASSES

_ALL_AROUND = 0.9  # a value on this share of the masks' borders is the background


@dataclass(frozen=True)
class SeenMask:
    """What `init` keeps of one mask. The mappings are by the values that a viewer shows.

    Attributes:
        site: The path of the site's data.
        error: Makes an error that names the mask's file.
        indices: Each value's index, if the mask has a palette.
        areas: Each value's share of the mask.
        outlines: The length of each value's outline, where the mask's side is 1.
        borders: Each value's share of the mask's border.
    """

    site: str
    error: Callable[[str], InputError]
    indices: Mapping[MaskValue, int]
    areas: Mapping[MaskValue, float]
    outlines: Mapping[MaskValue, float]
    borders: Mapping[MaskValue, float]

    @classmethod
    def of(cls, mask: StoredMask, site: str, error: Callable[[str], InputError]) -> "SeenMask":
        """Measure a mask."""
        values = list(mask.shown.values())
        places = np.searchsorted(list(mask.shown), mask.codes).astype(np.uint8)
        pairs = (places[1:], places[:-1]), (places[:, 1:], places[:, :-1])
        outline = np.concatenate(
            [side[one != other] for one, other in pairs for side in (one, other)]
        )
        border = np.concatenate([places[0], places[-1], places[:, 0], places[:, -1]])
        measures = (places.ravel(), places.size), (outline, places.size**0.5), (border, len(border))
        shares = (np.bincount(found, minlength=len(values)) / whole for found, whole in measures)
        by_value = [
            {v: share for v, share in zip(values, each.tolist(), strict=True) if v != UNLABELLED}
            for each in shares
        ]
        indices = {value: code for code, value in mask.shown.items() if mask.is_palette}
        return cls(site, error, indices, *by_value)


@dataclass
class MaskClasses:
    """The values that mark each class, with the background's first, and those that mark none."""

    values: list[list[MaskValue]]
    ignored: list[MaskValue] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """A name for each class, which the user may change."""
        others = [str(own[0]) for own in self.values[1:]]
        return ["background", *(others if len(others) > 1 else ["foreground"])]


def classes_in(masks: Sequence[SeenMask], min_cell: int) -> MaskClasses:
    """Return the classes. If they are unclear, raise `InputError` with any file at fault."""
    groups = _by_palette(masks)
    held = [{key for key, own in groups.items() if own & mask.areas.keys()} for mask in masks]
    background = _background(masks, groups)
    found = MaskClasses([sorted(groups.pop(background), key=_order)])
    if background != 0:
        found.remarks.append(f"the mask value {background} is taken for the background")
    held = [own - {background} for own in held]
    colours = [key for key in groups if isinstance(key, str)]
    if groups.keys() <= {1, WHITE, *colours[:1]} and _are_never_together(masks, held):
        groups = {1: set[MaskValue]().union(*groups.values())} if groups else {}
        held = [{1} if own else set() for own in held]
    elif _is_void(groups, held):
        found.ignored = sorted(groups.pop(WHITE), key=_order)
        held = [own - {WHITE} for own in held]
        found.remarks.append(
            f"the mask value {WHITE} is taken to mean that a pixel has no label; if it is a class, "
            "move it from data.mask_ignored to data.mask_values, and name it in data.classes"
        )
    if not groups:
        raise InputError("the sites' masks show only the background; give masks of what to find")
    if len(groups) >= MAX_MASK_CLASSES:
        raise max(masks, key=lambda mask: len(mask.areas)).error(
            f"and the other masks have {len(groups)} values, as if each object had its own; give "
            f"all objects of a class one value, for at most {MAX_MASK_CLASSES} classes"
        )
    if len(groups) > 1:
        _refuse_rare_values(masks, held, min(min_cell, max(2, len(masks) // 5)))
        _refuse_other_codes(masks, held)
    found.values += [sorted(groups[key], key=_order) for key in sorted(groups, key=_order)]
    return found


def _order(value: MaskValue) -> tuple[bool, MaskValue]:
    return isinstance(value, str), value


def _by_palette(masks: Sequence[SeenMask]) -> dict[MaskValue, set[MaskValue]]:
    """Group the values. Colours go by their index, unless the palettes disagree about one."""
    pairs = {pair for mask in masks for pair in mask.indices.items()}
    index_of: dict[MaskValue, int] = dict(pairs)
    indices = {0, *index_of.values()}
    if len(index_of) < len(pairs) or any(value in indices - {index} for value, index in pairs):
        index_of = {}
    groups = defaultdict[MaskValue, set[MaskValue]](set)
    for value in {value for mask in masks for value in mask.areas}:
        key = index_of.get(value, value)
        groups[key] |= {key, value}
    return dict(groups)


def _background(masks: Sequence[SeenMask], groups: Mapping[MaskValue, set[MaskValue]]) -> MaskValue:
    """Return 0, unless there is none, or another value lies all around the images."""
    around = {
        key: sum(mask.borders.get(value, 0) for mask in masks for value in own) / len(masks)
        for key, own in groups.items()
    }
    if not around:
        raise InputError("no pixel of the sites' masks has a label; give masks of what to find")
    commonest = max(sorted(around, key=_order), key=around.__getitem__)
    return 0 if 0 in groups and around[commonest] < _ALL_AROUND else commonest


def _are_never_together(masks: Sequence[SeenMask], held: Sequence[set[MaskValue]]) -> bool:
    """Return whether each mask marks at most one thing. A few masks that do not are refused."""
    mixed = [mask for mask, own in zip(masks, held, strict=True) if len(own) > 1]
    uses = Counter(key for own in held for key in own)
    if mixed and len(mixed) < min(uses.values()) / 4:
        listed = " and ".join(map(str, sorted(uses, key=_order)))
        raise mixed[0].error(
            f"has both {listed}, and most masks have only one of them; correct it or, if they are "
            "two classes, save the classes as 1 and 2"
        )
    return not mixed


def _is_void(groups: Mapping[MaskValue, set[MaskValue]], held: Sequence[set[MaskValue]]) -> bool:
    """Return whether 255 stands beside classes that are numbered from 1, as in Pascal VOC."""
    with_it = [own for own in held if WHITE in own]
    is_numbered = groups.keys() - {WHITE} == set(range(1, len(groups)))
    return is_numbered and sum(len(own) > 1 for own in with_it) > len(with_it) / 2


def _refuse_rare_values(
    masks: Sequence[SeenMask], held: Sequence[set[MaskValue]], least: int
) -> None:
    uses = Counter(key for own in held for key in own)
    for mask, own in zip(masks, held, strict=True):
        for value in sorted((key for key in own if uses[key] < least), key=_order):
            raise mask.error(
                f"has the value {value}, which is in only {uses[value]} of the sites' "
                f"{len(masks):,} masks; correct it or, if it is a class, give --min-cell "
                f"{uses[value]}"
            )


def _refuse_other_codes(masks: Sequence[SeenMask], held: Sequence[set[MaskValue]]) -> None:
    """Refuse a site that shares no value with the others, since it may number its classes apart."""
    by_site = defaultdict[str, set[MaskValue]](set)
    for mask, own in zip(masks, held, strict=True):
        by_site[mask.site] |= own
    for site, own in by_site.items():
        others = set[MaskValue]().union(
            *(theirs for name, theirs in by_site.items() if name != site)
        )
        if own and others and own.isdisjoint(others):
            ours, theirs = (", ".join(map(str, sorted(each, key=_order))) for each in (own, others))
            raise InputError(
                f"{site} marks its masks with {ours:.100}, and the other sites with {theirs:.100}; "
                "save every site's masks with the same values"
            )
