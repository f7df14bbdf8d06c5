"""Restricts predictions to the classes that the user names."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

import torch
from detectron2.structures import Instances

from ..errors import UserError


def find_class_indices(classes: str | Iterable[str], class_names: Sequence[str]) -> list[int]:
    """Return the sorted indices in `class_names` of one name or of several."""
    indices = set()
    for name in [classes] if isinstance(classes, str) else classes:
        if name not in class_names:
            similar_names = get_close_matches(str(name).lower(), class_names)
            hint = (
                f"Similar: {similar_names}"
                if similar_names
                else f"Its classes: {list(class_names)}"
            )
            raise UserError(f"The model has no class named {name!r}. {hint}.")
        indices.add(class_names.index(name))
    return sorted(indices)


def filter_classes(instances: Instances, class_indices: Sequence[int] | None) -> Instances:
    """Return the instances of the classes `class_indices`, or all instances for None."""
    if class_indices is None:
        return instances
    classes = instances.pred_classes
    return instances[torch.isin(classes, classes.new_tensor(class_indices))]
