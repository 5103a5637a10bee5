"""The calls that a rollout makes about one model. Each raises StartupError if the server does not do as asked."""

from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct

from edge.core.errors import StartupError, quoted
from edge.core.traffic import Traffic
from edge.telemetry.status import ModelStatus, ServerStatus
from edge.telemetry.traffic import TrafficStatus
from edge.tools.client import Client


class Reading(Struct, frozen=True):
    """What `/status` says of the model."""

    versions: dict[str, ModelStatus]
    traffic: TrafficStatus | None

    @property
    def default(self) -> str:
        return next((version for version, model in self.versions.items() if model.is_default), "")


class ServedModel:
    def __init__(self, name: str, client: Client, patient_client: Client) -> None:
        """The second client is for a load."""
        self.name, self._segment = name, quote(name, safe="")
        self._client, self._patient_client = client, patient_client

    def read(self) -> Reading:
        status: ServerStatus = self._call("GET", "/status", ServerStatus)
        versions = {model.version: model for model in status.models if model.name == self.name}
        return Reading(versions, next((each for each in status.traffic if each.name == self.name), None))

    def put(self, traffic: Traffic, **fields: object) -> str:
        """Returns the default version afterwards."""
        body = msgspec.json.encode(msgspec.to_builtins(traffic) | fields)
        return str(self._call("PUT", f"/models/{self._segment}/traffic", dict, body).get("defaultVersion"))

    def set_default(self, version: str) -> None:
        """Leaves the weights and the shadow as they are."""
        self._call("PUT", f"/models/{self._segment}/{quote(version, safe='')}/set-default", dict)

    def serves_all_versions(self) -> bool:
        return "all" in self._call("GET", f"/v2/models/{self._segment}/config", dict).get("version_policy", {})

    def register(self, version: str) -> None:
        """Loads that folder of the model's, beside the versions that are served."""
        query = urlencode({"url": f"{self.name}/{version}", "synchronous": "true"})
        self._call("POST", f"/models?{query}", dict)

    def unregister(self, version: str) -> None:
        self._call("DELETE", f"/models/{self._segment}/{quote(version, safe='')}", dict)

    def _call(self, method: str, path: str, kind: Any, body: bytes = b"") -> Any:
        reply = (self._patient_client if method == "POST" else self._client).call(method, path, body)
        try:
            if reply.status == 200:
                return msgspec.json.decode(reply.body, type=kind)
            error = msgspec.json.decode(reply.body, type=dict)
            problem = str(error.get("message") or error.get("error"))[:500]
        except (ValueError, msgspec.MsgspecError, RecursionError):
            problem = f"that is not Edge's reply: {quoted(reply.body.decode(errors='replace'))}"
        raise StartupError(f"{method} {path} got {reply.status}: {problem}")
