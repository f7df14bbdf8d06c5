"""Decides, for a whole set of masks, which values are background, ignored, and objects."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...errors import UserError
from .class_lists import COLOR_FLAG, format_value, is_background_name, is_ignore_name, pack_color
from .mask_runs import MaskSummary, count_parts

CLASS_MULTIPLIER = 1000
IGNORE_VALUES = (255, 10000, 65535)  # by convention, as are all negative values
VOC_VOID_COLOR = pack_color(224, 224, 192)

_ENCODINGS = ("plain", "soft", "class-instance")
_FULL_SCALES = (1, 255, 65535)
_VALUE_ITEM = re.compile(r"(background|ignore)\s*=\s*(?:(-?\d+)|rgb:(\d+):(\d+):(\d+))")

type Summaries = Mapping[Path, MaskSummary]


@dataclass
class MaskOptions:
    """What the user stated. None leaves a decision to the data."""

    encoding: str | None = None
    background: set[int] | None = None
    ignored: set[int] | None = None  # added to the conventional ones; empty for `ignore=none`

    @classmethod
    def from_text(cls, text: str) -> "MaskOptions":
        options = cls()
        for item in filter(None, map(str.strip, text.lower().split(","))):
            if item in _ENCODINGS and options.encoding in (None, item):
                options.encoding = item
            elif item == "ignore=none":
                options.ignored = options.ignored or set()
            elif match := _VALUE_ITEM.fullmatch(item):
                value = int(match[2]) if match[2] else pack_color(*map(int, match.group(3, 4, 5)))
                if match[1] == "background":
                    options.background = {value, *(options.background or ())}
                else:
                    options.ignored = {value, *(options.ignored or ())}
            else:
                raise UserError(
                    f"--mask-values cannot take {item!r}. It takes, separated by commas, one of "
                    f"{', '.join(_ENCODINGS)}, and any of background=VALUE, ignore=VALUE and "
                    "ignore=none. VALUE is an integer or rgb:R:G:B."
                )
        if conflicts := (options.background or set()) & (options.ignored or set()):
            raise UserError(
                f"--mask-values names {format_values(conflicts)} as both background and ignore."
            )
        return options


@dataclass
class MaskEncoding:
    summaries: Summaries  # with soft edges thresholded
    background: set[int] = field(default_factory=set)
    ignored: set[int] = field(default_factory=set)
    foreground: set[int] = field(default_factory=set)
    is_soft: bool = False
    is_class_instance: bool = False


class EncodingResolver:
    """Makes the decisions in order. Each is taken from `options` if it is stated there."""

    def __init__(
        self, summaries: Summaries, source_name: str, option_text: str, names: Mapping[int, str]
    ) -> None:
        self.summaries = summaries
        self.source_name = source_name
        self.option_text = option_text
        self.options = MaskOptions.from_text(option_text)
        self.names = names

    def resolve_encoding(self, has_object_files: bool) -> MaskEncoding:
        """`has_object_files` says that an image may have several files, each with one value."""
        encoding = self.options.encoding
        is_soft = encoding == "soft" or (encoding is None and self._has_soft_edges())
        if is_soft:
            self._apply_threshold()
        elif encoding is None:
            self._normalize_binary_values(has_object_files)
        values = set(collect_values(self.summaries.values()))
        is_class_instance = encoding == "class-instance" or (
            encoding is None and self._is_class_instance(values)
        )
        if is_class_instance:
            background = self._select_stuff_values(values)
        else:
            background = self.options.background or {self._select_background(values)}
        ignored = set(self.options.ignored or ())
        if self.options.ignored != set():
            candidates = values - background - ignored
            ignored |= {v for v in candidates if self._is_ignored(v, candidates, is_class_instance)}
        elif is_class_instance:
            background |= {value for value in values if value < CLASS_MULTIPLIER}
        background = background - ignored
        foreground = values - background - ignored
        if background and not self.options.background:
            self._validate_polarity(background, foreground)
        return MaskEncoding(
            self.summaries, background, ignored & values, foreground, is_soft, is_class_instance
        )

    def _build_error(self, observation: str, choices: Mapping[str, str]) -> UserError:
        """Each choice is shown with the options already given, so that it can replace them."""
        prefix = "".join(f"{item.strip()}," for item in self.option_text.split(",") if item.strip())
        advice = ", or ".join(
            f"--mask-values {prefix}{item} if {condition}" for item, condition in choices.items()
        )
        return UserError(f"In the masks of {self.source_name}, {observation}. Use {advice}.")

    def _is_undecided(self, values: np.ndarray) -> np.ndarray:
        """Mark the `values` that are neither negative nor stated to be ignored."""
        return (values >= 0) & ~np.isin(values, list(self.options.ignored or ()))

    def _has_soft_edges(self) -> bool:
        """Whether most values between each file's extremes occur only as transitions."""
        blended_count = solid_count = 0
        solid_path = None
        for path, summary in self.summaries.items():
            kept = np.flatnonzero(self._is_undecided(summary.values))
            if len(kept) < 3:
                continue
            levels = compute_intensities(summary.values[kept])
            # JPEG noise lies within 10% of the extremes.
            is_intermediate = abs(2 * levels - levels.min() - levels.max()) < 0.8 * np.ptp(levels)
            areas = summary.areas[kept]
            is_blended = 2 * summary.transition_areas[kept] >= areas
            if not is_blended.any():
                solid_count += len(kept) - 2
                continue
            blended_count += is_blended.sum()
            solid_count += (is_intermediate & ~is_blended).sum()
            is_large = areas > 0.02 * (areas.sum() - areas.max())
            is_solid = 4 * summary.transition_areas[kept] < areas
            if (is_intermediate & is_solid & is_large).any():
                solid_path = path
        if blended_count <= solid_count / 2:
            return False
        if solid_path:
            raise self._build_error(
                f"edges are blended, but there are several solid values too, as in {solid_path}. "
                "If the masks were anti-aliased or resized, export them again with nearest-"
                "neighbour interpolation",
                {"soft": "they are binary masks", "plain": "every value is exact"},
            )
        return True

    def _apply_threshold(self) -> None:
        """Replace each value by the darkest or the brightest of the set, whichever is nearer."""
        values = np.array(collect_values(self.summaries.values()), np.int64)
        values = values[self._is_undecided(values)]
        if not len(values):
            return
        levels = compute_intensities(values)
        low, high = values[levels.argmin()], values[levels.argmax()]
        thresholded = {}
        for path, summary in self.summaries.items():
            file_levels = compute_intensities(summary.values)
            # Files of one set may differ in bit depth.
            full_scale = next((s for s in _FULL_SCALES if file_levels.max() <= s), np.inf)
            is_high = 2 * file_levels >= levels.min() + min(levels.max(), full_scale)
            is_undecided = self._is_undecided(summary.values)
            new_values = np.where(is_undecided, np.where(is_high, high, low), summary.values)
            thresholded[path] = summary.replace_values(new_values)
        self.summaries = thresholded

    def _normalize_binary_values(self, has_object_files: bool) -> None:
        """Give binary files one foreground value, where some store 1 and others 255."""
        if self.options.background not in (None, {0}) or self.options.ignored:
            return
        foregrounds = [summary.values[summary.values > 0] for summary in self.summaries.values()]
        values = {int(value) for foreground in foregrounds for value in foreground[:1]}
        if len(values) < 2 or any(len(foreground) > 1 for foreground in foregrounds):
            return
        if has_object_files or values <= set(_FULL_SCALES) - self.names.keys() | {1}:
            self.summaries = {
                path: summary.replace_values(
                    np.where(summary.values > 0, max(values), summary.values)
                )
                for path, summary in self.summaries.items()
            }

    def _is_class_instance(self, values: set[int]) -> bool:
        ids = {value for value in values if value > 0 and value not in IGNORE_VALUES}
        ids -= (self.options.ignored or set()) | (self.options.background or set())
        large = sorted(value for value in ids if value >= CLASS_MULTIPLIER)
        # Ids that count through 1000, or that are arbitrary, also have high remainders.
        if not large or large[-1] >= COLOR_FLAG or any(v % CLASS_MULTIPLIER >= 500 for v in ids):
            return False
        first_instances = dict(divmod(value, CLASS_MULTIPLIER) for value in reversed(large))
        has_stuff = len(large) < len(ids)
        if (
            max(first_instances.values()) <= 1
            and any(value % CLASS_MULTIPLIER for value in large)
            and not (has_stuff and self._compute_border_fractions().get(0, 0) > 0.5)
        ):
            return True
        raise self._build_error(
            f"the values {format_values(ids)} have two interpretations",
            {
                "class-instance": f"they are class x {CLASS_MULTIPLIER} + instance",
                "plain": "each is an object's or a class's id",
            },
        )

    def _select_stuff_values(self, values: set[int]) -> set[int]:
        """Values under 1000 are classes without instances, or else crowds of a class with some."""
        classes = {value // CLASS_MULTIPLIER for value in values - set(IGNORE_VALUES)} - {0}
        stuff = {value for value in values if 0 <= value < CLASS_MULTIPLIER} - classes - {255}
        return stuff | (self.options.background or set())

    def _compute_border_fractions(self) -> dict[int, float]:
        totals: Counter[int] = Counter()
        for summary in self.summaries.values():
            totals.update(dict(zip(summary.values.tolist(), summary.border_areas.tolist())))
        for value in self.options.ignored or ():
            del totals[value]
        total = totals.total() or 1
        return {value: count / total for value, count in totals.items()}

    def _select_background(self, values: set[int]) -> int:
        named = [value for value in values if is_background_name(self.names.get(value, ""))]
        if named:
            return min(named)
        fractions = self._compute_border_fractions()
        if not fractions or 0 in self.names:
            return 0
        candidate = max(fractions, key=fractions.__getitem__)
        if len(fractions) == 2 and min(fractions) >= 0:
            return self._select_polarity(fractions)
        if candidate == 0 or fractions[candidate] < 0.5 or fractions.get(0, 0) >= 0.1:
            return 0
        is_white = candidate in _FULL_SCALES[1:]
        has_colors = max(values) >= COLOR_FLAG
        if (0 not in values and (is_white or has_colors)) or (
            is_white and has_colors and fractions[candidate] >= 0.9
        ):
            return candidate
        raise self._build_background_error(candidate, 0, fractions)

    def _select_polarity(self, fractions: Mapping[int, float]) -> int:
        """Return the background of binary masks: the value that surrounds the other."""
        low, high = sorted(fractions, key=lambda value: compute_intensities(np.array(value)))
        if fractions[low] >= 0.5:
            return low
        if fractions[high] >= 0.9 and self._is_connected(high):
            return high
        raise self._build_background_error(high, low, fractions)

    def _validate_polarity(self, background: set[int], foreground: set[int]) -> None:
        """Raise if a file's whole border has a value that may be a second background."""
        suspects = foreground if len(foreground) == 1 else foreground & set(_FULL_SCALES[1:])
        for path, summary in self.summaries.items():
            first, *others = summary.values[summary.border_areas > 0].tolist()
            if first in suspects and not others and len(summary.values) > 1:
                name = format_value(min(background))
                raise self._build_error(
                    f"the background is {name}, but that of {path} appears to be "
                    f"{format_value(first)}. If it is, give that file the others' values",
                    {f"background={name}": "the file is correct"},
                )

    def _validate_ignore_value(self, value: int, ids: list[int]) -> None:
        """Raise if `value` is in no file with `ids`, as where binary and id masks are mixed."""
        paths = [path for path, summary in self.summaries.items() if value in summary.values]
        if not any(np.isin(self.summaries[path].values, ids).any() for path in paths):
            raise self._build_error(
                f"the value {value} occurs only in files without other objects, such as "
                f"{paths[0]}. If those are binary masks, give them a separate directory and --data",
                {f"ignore={value}": "it marks unlabelled pixels", "ignore=none": "it is an object"},
            )

    def _is_connected(self, value: int) -> bool:
        """Whether `value` is typically one region, unlike cells between dark membranes."""
        part_counts = [count_parts(s, s.values == value) for s in self.summaries.values()]
        return bool(np.mean([counts[0] for counts in part_counts if counts]) < 1.5)

    def _build_background_error(
        self, candidate: int, default: int, fractions: Mapping[int, float]
    ) -> UserError:
        name = format_value(candidate)
        observation = f"the value {name} covers {fractions[candidate]:.0%} of the image borders"
        if len(others := fractions.keys() - {candidate, 0}) > 1:
            observation += (
                f". If one of the others ({format_values(others)}) marks outlines or unlabelled "
                "pixels, as in a trimap, append ,ignore=VALUE to this option"
            )
        return self._build_error(
            observation,
            {
                f"background={name}": "it is the background",
                f"background={format_value(default)}": "it is not",
            },
        )

    def _is_ignored(self, value: int, candidates: set[int], is_class_instance: bool) -> bool:
        if is_class_instance:
            # 10000 is class 10's first instance only if that class has others.
            is_instance = value == 10000 and 10001 in candidates
            return value < CLASS_MULTIPLIER or (value in IGNORE_VALUES and not is_instance)
        if value in self.names:
            return is_ignore_name(self.names[value])
        if value < 0 or value == VOC_VOID_COLOR:
            return True
        if value not in IGNORE_VALUES:
            return False
        others = sorted(other for other in candidates if other >= 0 and other != value)
        # It is the foreground of a binary mask, or one id among its neighbours.
        if not others or others[-1] >= value - 1:
            return False
        if others[-1] < 64 or 2 * len(others) >= others[-1]:
            self._validate_ignore_value(value, others)
            return True
        # Ids that were scaled for display are spread over the whole range.
        if others[0] >= value / 8 or others[-1] >= 0.8 * value:
            return False
        raise self._build_error(
            f"the value {value} is far above the others ({format_values(others)})",
            {f"ignore={value}": "it marks unlabelled pixels", "ignore=none": "it is an object"},
        )


def collect_values(summaries: Iterable[MaskSummary]) -> list[int]:
    return sorted({value for summary in summaries for value in summary.values.tolist()})


def compute_intensities(values: np.ndarray) -> np.ndarray:
    """Return grey values unchanged, and the mean channel of packed colours."""
    channel_sum = sum((values >> shift) & 0xFFFF for shift in (32, 16, 0))
    return np.where(values >= COLOR_FLAG, channel_sum / 3, values)


def format_values(values: Iterable[int]) -> str:
    names = [format_value(value) for value in sorted(values)]
    return ", ".join(names if len(names) <= 6 else [*names[:4], "...", names[-1]])
