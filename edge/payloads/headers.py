"""Which of a request's headers a processor may see."""

import base64
import os
import re
from collections.abc import Callable

from edge.core.inference import Headers
from edge.core.settings import Settings
from edge.host.logs import log

HeaderFilter = Callable[[Headers], dict[str, str]]

_SECRET_NAME = re.compile(
    r"authoriz|authentic|cookie|token|secret|passw|credential|jwt|(api|admin|access)key|(^|[-_])(key|auth)($|[-_])"
)


def header_filter(settings: Settings) -> HeaderFilter | None:
    """None if no header may be seen."""
    listed = dict.fromkeys(name.strip().lower() for name in settings.payload_header)
    for name in filter(_SECRET_NAME.search, listed):
        log.warning("--payload-header %s is ignored: keys and cookies never appear in payloads", name)
    names = [(os.fsencode(name), name) for name in listed if not _SECRET_NAME.search(name)]
    keys = [key.encode() for key in (settings.api_key, settings.admin_key) if key]

    def allowed(headers: Headers) -> dict[str, str]:
        found = {}
        for raw_name, name in names:
            value = headers.get(raw_name)
            if value is not None and not any(key in value for key in keys):
                found[name] = (base64.b64encode(value) if name.endswith("-bin") else value).decode(errors="replace")
        return found

    return allowed if names else None
