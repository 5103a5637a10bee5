"""Reads a `--payload-processor` URI: which processor it names, and which calls it selects."""

import hashlib
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Literal
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct, structs

from edge.core.errors import StartupError, quoted
from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER, HTTP_INFER, HTTP_PREDICTIONS
from edge.core.settings import BOOLEANS

ENTRY_POINT_GROUP = "edge.payload_processors"
SPOOLS_FOLDER = "spool"
_METHODS = (HTTP_INFER, HTTP_PREDICTIONS, GRPC_INFER, GRPC_STREAM_INFER)
# ModelMesh's manual writes `#predict` for inference.
_ALL_METHODS = ("", "*", "predict")
_OWN_OPTIONS = ("sample", "errors_only", "timeout_secs")
# Other names belong to plug-ins and receivers, so any further option of Edge's must begin with this.
_RESERVED_PREFIX = "edge_"
_DEFAULT_DISK_BYTES = 1024**3
_LEAST_DISK_BYTES = 4096


class ProcessorSpec(Struct, frozen=True, kw_only=True):
    kind: Literal["logger", "file", "http", "python"]
    #: For the log and the metrics.
    label: str
    #: Up to the query. It may hold credentials, as may `target` and `options`.
    uri: str
    #: The URL to post to, or `module:Class`.
    target: str = ""
    #: Where it writes captures or its spool, and how much.
    folder: str = ""
    max_bytes: int = _DEFAULT_DISK_BYTES
    options: dict[str, str] = {}
    timeout_s: float = 30.0
    #: These two are empty to select all.
    model: str = ""
    method: str = ""
    sample: float = 1.0
    errors_only: bool = False


def read_uris(uris: Sequence[str], state_dir: str) -> list[ProcessorSpec]:
    """Raises StartupError. Imports none of the code that they name."""
    specs: list[ProcessorSpec] = []
    labels: list[str] = []
    for uri in uris:
        try:
            spec = _read(uri, state_dir)
            if spec.folder and any(spec.folder == other.folder for other in specs):
                raise ValueError("each capture needs a folder of its own" if spec.kind == "file" else "is given twice")
        except ValueError as error:
            raise StartupError(f"--payload-processor {_without_secrets(uri)}: {error}") from None
        labels.append(spec.label)
        count = labels.count(spec.label)
        specs.append(spec if count == 1 else structs.replace(spec, label=f"{spec.label} ({count})"))
    return specs


def _without_secrets(uri: str) -> str:
    base, *rest = re.split("[?#]", uri, maxsplit=1)
    if "@" in "".join(rest):
        # There is no telling a password with a "?" in it from a query with an "@", and either is secret.
        base = f"{base.partition(':')[0]}:..."
    return quoted(re.sub(r"(?s)(^|//)(?!.*//.*@).*@", r"\1", base), 200)


def _read(uri: str, state_dir: str) -> ProcessorSpec:
    rest, _, fragment = uri.partition("#")
    base, _, query = rest.partition("?")
    if not (match := re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*):(.*)", base)):
        raise ValueError("expected a URI, such as logger://* or file:///DIR")
    scheme, place = match[1].lower(), match[2]
    parts = [part for part in query.split("&") if part]
    models = [unquote(part) for part in parts if "=" not in part]
    if len(models) > 1:
        raise ValueError(f"the query names {len(models)} models; expected one, and options as name=value")
    options = {
        unquote(name): unquote(value) for name, is_option, value in (p.partition("=") for p in parts) if is_option
    }
    spec = ProcessorSpec(
        kind="python",
        label=scheme,
        uri=base,
        model=models[0] if models and models != ["*"] else "",
        method=_method(unquote(fragment)),
        sample=_number(options, "sample", 1.0, 0, 1),
        errors_only=_boolean(options, "errors_only"),
        timeout_s=_number(options, "timeout_secs", 30.0, 0.1, 86400),
    )
    if scheme in ("file", "http", "https"):
        size = _number(options, "max_bytes", _DEFAULT_DISK_BYTES, _LEAST_DISK_BYTES, 2**60)
        spec = structs.replace(spec, max_bytes=int(size))
    if scheme in ("logger", "file") and options:
        valid = ", ".join(_OWN_OPTIONS + ("max_bytes",) * (scheme == "file"))
        raise ValueError(f"unknown option {quoted(next(iter(options)))}; the options are {valid}")
    if reserved := [name for name in options if name.startswith(_RESERVED_PREFIX)]:
        raise ValueError(f"unknown option {quoted(reserved[0])}; names that begin with {_RESERVED_PREFIX} are reserved")
    if scheme == "logger":
        return structs.replace(spec, kind="logger")
    if scheme == "file":
        if not (match := re.fullmatch(r"(?://(?:localhost)?|(?!//))(/.*)", place)):
            raise ValueError("expected an absolute path, as in file:///var/lib/captures")
        return structs.replace(spec, kind="file", folder=os.path.realpath(unquote(match[1])))
    if scheme in ("http", "https"):
        kept = [part for part in parts if "=" not in part or unquote(part.partition("=")[0]) in options]
        return _receiver(spec, "&".join(kept), state_dir)
    if scheme == "python":
        return structs.replace(spec, label=base, target=_class_path(place), options=options)
    return structs.replace(spec, target=_entry_point(scheme), options=options)


def _method(name: str) -> str:
    if name in _ALL_METHODS:
        return ""
    for method in _METHODS:
        if name in (method, method.rpartition("/")[2]):
            return method
    raise ValueError(f"unknown method after the #; the methods are {', '.join(_METHODS)}")


def _number(options: dict[str, str], name: str, default: float, least: float, most: float) -> float:
    text = options.pop(name, None)
    try:
        value = default if text is None else float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise ValueError(f"{name} is {quoted(text)}; expected a number from {least} to {most}")
    return value


def _boolean(options: dict[str, str], name: str) -> bool:
    text = options.pop(name, "false")
    if text.lower() not in BOOLEANS:
        raise ValueError(f"{name} is {quoted(text)}; expected true/false, 1/0, yes/no or on/off")
    return BOOLEANS[text.lower()]


def _receiver(spec: ProcessorSpec, query: str, state_dir: str) -> ProcessorSpec:
    url = urlsplit(spec.uri)
    try:
        is_valid = bool((url.hostname or "").encode("idna")) and url.port != 0 and " " not in url.netloc
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("expected a host and perhaps a port, as in http://host:8080/path")
    origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
    path = quote((url.path or "/") + (f"?{query}" if query else ""), safe="%/?&=:@!$'()*+,;")
    # What is spooled for a receiver must still be found when its password, sample rate or cap has changed.
    identity = hashlib.sha256(f"{origin}{path} {spec.method} {spec.errors_only:d}".encode()).hexdigest()[:16]
    folder = os.path.join(state_dir, SPOOLS_FOLDER, identity)
    return structs.replace(spec, kind="http", label=origin, target=f"{url.scheme}://{url.netloc}{path}", folder=folder)


def _class_path(path: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", path):
        raise ValueError("expected python:package.module:Class")
    # Looking for a submodule would import its package.
    package = re.split("[.:]", path)[0]
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"no module named {package!r}: install it, or put its folder on PYTHONPATH")
    return path


def _entry_point(scheme: str) -> str:
    from importlib.metadata import entry_points

    installed = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if scheme not in installed:
        known = ", ".join(["logger", "file", "http", "https", "python", *sorted(installed)])
        raise ValueError(f"unknown scheme {scheme!r}; the schemes are {known}")
    return f"{installed[scheme].module}:{installed[scheme].attr}"
