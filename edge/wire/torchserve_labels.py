"""Makes class names fit to be the keys of one JSON object."""

from collections import Counter
from collections.abc import Sequence


def distinct_labels(labels: Sequence[str]) -> list[str]:
    """A repeated label gets its index: ImageNet has two classes called "crane"."""
    counts = Counter(labels)
    distinct = []
    for index, label in enumerate(labels):
        if counts[label] > 1:
            while label in counts:
                label = f"{label} ({index})"
        distinct.append(label)
    return distinct
