"""Class names in the forms that users store them: a sequence, a mapping, a text file or a JSON file."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from pathlib import Path
from typing import Any

from sdk.core.files import PathLike
from sdk.errors import InvalidArgumentError

LabelsLike = Sequence[str] | Mapping[Any, Any] | PathLike


def list_labels(source: LabelsLike) -> list[str]:
    """Return class names in the order of their indices.

    Args:
        source: A sequence, a mapping from index to name or from name to index, or the path of a labels file.

    Raises:
        InvalidArgumentError: `source` does not give one name to each index from 0.
    """
    if isinstance(source, str | os.PathLike):
        return read_labels(source)
    if isinstance(source, Mapping):
        return _order_labels(source)
    if isinstance(source, Set) and not hasattr(source, "mapping"):  # the keys of a dict are ordered
        raise InvalidArgumentError("`labels=` is a set, which has no order. Pass a list in the order of the outputs.")
    return [str(label) for label in source]


def read_labels(path: PathLike) -> list[str]:
    """Read a `.json` file with a list or a mapping, or a text file with one label on each non-blank line.

    Raises:
        InvalidArgumentError: The file is not UTF-8, or its JSON is not a list or a mapping of labels.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgumentError(
            f"{path} is not UTF-8 text. Save it as UTF-8, with one label on each line."
        ) from None
    if Path(path).suffix.lower() != ".json":
        return [line.strip() for line in text.splitlines() if line.strip()]
    try:
        document = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not valid JSON ({error}).") from error
    if not isinstance(document, list | dict):
        raise InvalidArgumentError(f"{path} must hold a list or a mapping of labels, got {document!r:.80}.")
    return list_labels(document)


def build_card_labels(source: LabelsLike | None, output_count: int) -> tuple[str, ...]:
    """Return one distinct label for each class of a model with `output_count` outputs.

    Raises:
        InvalidArgumentError: `source` has another number of labels.
    """
    class_count = max(output_count, 2)  # a single logit separates two classes
    labels = [str(index) for index in range(class_count)] if source is None else list_labels(source)
    if output_count == len(labels) == 1:
        labels.insert(0, f"not {labels[0]}")
    if len(labels) != class_count:
        raise InvalidArgumentError(f"There are {len(labels)} labels for the classifier's {output_count} outputs.")
    # ImageNet has two classes named "crane", and a target must identify one class.
    duplicates = {label for label, count in Counter(labels).items() if count > 1}
    return tuple(f"{label} ({index})" if label in duplicates else label for index, label in enumerate(labels))


def _order_labels(mapping: Mapping[Any, Any]) -> list[str]:
    has_integer_keys = all(isinstance(key, Integral) for key in mapping)
    has_integer_values = all(isinstance(value, Integral) for value in mapping.values())
    if has_integer_values and not has_integer_keys:
        names = {str(index): name for name, index in mapping.items()}
    else:
        names = {str(index): name for index, name in mapping.items()}  # JSON stores an index as a string
    labels = [names.get(str(index)) for index in range(len(mapping))]
    for index, label in enumerate(labels):
        if not isinstance(label, str | Integral):
            raise InvalidArgumentError(
                f"`labels=` must map each index from 0 to {len(mapping) - 1} to a name, or each name to its index. "
                f"Index {index} has {label!r:.80}."
            )
    return [str(label) for label in labels]
