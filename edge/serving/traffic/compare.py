"""How one call's new outputs differ from those that it had: in a capture, or from the live version."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from edge.core.errors import quoted
from edge.core.tensors import Tensor, to_array, unpack_strings

# Two classes whose scores were this close had no winner, and rounding may pick either.
_TIE = 1e-5


class Difference(Struct):
    largest_error: float = 0.0
    changed_top_class: bool = False
    #: It has NaN or infinity where it had a number.
    lost_a_number: bool = False
    #: The first way in which it is outside the tolerance; empty if it is within.
    problem: str = ""
    #: The name of the output that has it.
    output: str = ""


def compare(captured: Sequence[Tensor], answered: Sequence[Tensor], tolerance: float) -> Difference:
    """Outputs that only the new model has are no difference."""
    difference = Difference()
    by_name = {tensor.name: tensor for tensor in answered}
    for old in captured:
        new = by_name.get(old.name)
        if new is None:
            problem = "is missing"
        elif new.shape != old.shape:
            problem = f"has shape {list(new.shape)}, and had {list(old.shape)}"
        elif _kind(new) != _kind(old):
            problem = f"is {new.datatype}, and was {old.datatype}"
        elif new.datatype == old.datatype and new.data == old.data:
            problem = ""
        elif old.datatype == "BYTES":
            pairs = zip(unpack_strings(old.data), unpack_strings(new.data), strict=True)
            problem = _first([_compare_text(*pair, tolerance, difference) for pair in pairs])
        elif _kind(old) == "float":
            problem = _compare_scores(to_array(old), to_array(new), tolerance, difference)
        else:
            problem = _compare_exactly(to_array(old).ravel(), to_array(new).ravel())
        if problem and not difference.problem:
            difference.output, difference.problem = old.name, f"output {quoted(old.name)} {problem}"
    return difference


def _kind(tensor: Tensor) -> str:
    if "INT" in tensor.datatype:
        return "integer"
    return tensor.datatype if tensor.datatype in ("BYTES", "BOOL") else "float"


def _first(problems: list[str]) -> str:
    return next(filter(None, problems), "")


def _compare_exactly(old: Any, new: Any) -> str:
    if old.dtype != new.dtype:
        # numpy would compare UINT64 and INT64 as floats.
        old, new = old.astype(object), new.astype(object)
    changed = np.flatnonzero(old != new)
    return f"has {new[changed[0]]} where it had {old[changed[0]]}" if changed.size else ""


def _compare_scores(old: Any, new: Any, tolerance: float, difference: Difference) -> str:
    if not old.size:
        return ""
    with np.errstate(all="ignore"):
        old, new = np.atleast_1d(old.astype(np.float64)), np.atleast_1d(new.astype(np.float64))
        same = (old == new) | (np.isnan(old) & np.isnan(new))
        errors = np.where(same, 0.0, np.abs(new - old))
        errors[np.isnan(errors)] = math.inf
        outside = np.isinf(errors) | (errors > tolerance * (1 + np.abs(old)))
        best = old.max(axis=-1, keepdims=True)
        chosen = np.take_along_axis(old, new.argmax(axis=-1, keepdims=True), axis=-1)
        # One axis is more often one value for each row than a row of classes.
        if old.ndim > 1 and (best - chosen > _TIE * np.abs(chosen)).any():
            difference.changed_top_class = True
    difference.largest_error = max(difference.largest_error, float(errors.max()))
    if not outside.any():
        return ""
    difference.lost_a_number |= bool((np.isfinite(old) & ~np.isfinite(new)).any())
    worst = np.where(outside, errors, 0).argmax()
    return f"has {new.flat[worst]:.7g} where it had {old.flat[worst]:.7g}"


def _compare_text(old: bytes, new: bytes, tolerance: float, difference: Difference) -> str:
    """A handler's reply is JSON with scores inside, and these get the tolerance too."""
    if old == new:
        return ""
    try:
        if old.lstrip()[:1] in (b"{", b"["):
            # Unlike msgspec, this reads the NaN that a reply may hold.
            return _compare_json(json.loads(old), json.loads(new), tolerance, difference)
    except (ValueError, RecursionError, OverflowError):
        pass
    difference.lost_a_number |= new in (b"NaN", b"Infinity", b"-Infinity")
    return f"has {quoted(new.decode(errors='replace'))} where it had {quoted(old.decode(errors='replace'))}"


def _compare_json(old: Any, new: Any, tolerance: float, difference: Difference) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        if _are_scores(list(old.values()), list(new.values())):
            best, chosen = max(old.values()), old.get(max(new, key=new.__getitem__))
            difference.changed_top_class |= chosen is None or best - chosen > _TIE * abs(chosen)
        if old.keys() == new.keys():
            return _first([_compare_json(old[key], new[key], tolerance, difference) for key in old])
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        if _are_scores(old, new):
            return _compare_scores(np.array([old]), np.array([new]), tolerance, difference)
        return _first([_compare_json(*pair, tolerance, difference) for pair in zip(old, new, strict=True)])
    elif _are_scores([old], [new]):
        return _compare_scores(np.array(old), np.array(new), tolerance, difference)
    return "" if old == new else f"has {quoted(new)} where it had {quoted(old)}"


def _are_scores(old: list[Any], new: list[Any]) -> bool:
    kinds = set(map(type, old + new))
    return bool(old and new) and float in kinds and kinds <= {int, float}
