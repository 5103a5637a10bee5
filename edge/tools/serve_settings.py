"""`edge serve`: checks the operator's flags against one another, and works out the settings that they leave open."""

import os
import re
from typing import Any

from msgspec import structs

from edge.catalog.saved_state import default_state_dir
from edge.core.errors import StartupError, quoted
from edge.core.settings import Settings
from edge.front.access import host_name, is_loopback
from edge.front.cors import canonical_origin
from edge.host.cores import memory_limit
from edge.host.keys import KeyKind, check_key, read_key_file
from edge.repository.sources.layout import examples_path
from edge.telemetry.tracing.config import read_config


def settle(paths: tuple[str, ...], given: dict[str, Any]) -> Settings:
    """Afterwards each setting stands in one field: no alias or empty default is left to interpret."""
    settings = Settings(**given)
    repositories = (*paths, *settings.model_repository) or (examples_path(),)
    if settings.enable_model_api and given.get("model_control_mode", "explicit") != "explicit":
        raise StartupError(f"--enable-model-api contradicts --model-control-mode {settings.model_control_mode}")
    settings = structs.replace(
        settings,
        model_repository=repositories,
        model_control_mode="explicit" if settings.enable_model_api else settings.model_control_mode,
        state_dir=os.path.abspath(os.path.expanduser(settings.state_dir or default_state_dir(repositories))),
        http_address=settings.http_address or settings.host,
        grpc_address=settings.grpc_address or settings.host,
        metrics_address=settings.metrics_address or settings.host,
        api_key=_key("api", given),
        admin_key=_key("admin", given),
        payload_processor=settings.payload_processor or tuple(os.environ.get("MM_PAYLOAD_PROCESSORS", "").split()),
    )
    if settings.require_api_key and not settings.api_key:
        raise StartupError(
            "an API key is required: set EDGE_API_KEY or --api-key-file. To serve anyone who can reach the ports, "
            "set EDGE_REQUIRE_API_KEY=false or give --no-require-api-key"
        )
    for name in settings.allowed_host:
        if name != "*" and not host_name(name):
            raise StartupError(f"--allowed-host {quoted(name)}: expected one host name, such as models.example, or *")
    for origin in settings.cors_origin:
        if not canonical_origin(origin):
            raise StartupError(
                f"--cors-origin {quoted(origin)}: expected a scheme and a host with no path, "
                "such as https://app.example or http://localhost:5173, or *"
            )
    addresses = [settings.http_address] + [settings.grpc_address] * settings.allow_grpc
    if settings.model_control_mode == "explicit" and not settings.admin_key and not all(map(is_loopback, addresses)):
        raise StartupError("anyone on the network could change the models: set --admin-key, or listen on loopback only")
    if settings.allow_client_shm and not settings.admin_key and not all(map(is_loopback, addresses)):
        raise StartupError(
            "with --allow-client-shm, anyone on the network could read and write this box's shared memory: "
            "set --admin-key, or listen on loopback only"
        )
    read_config(settings.trace_config, os.environ)
    if settings.load_model and settings.model_control_mode != "explicit":
        raise StartupError("--load-model needs --model-control-mode explicit")
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise StartupError("--tls-cert and --tls-key go together")
    if settings.shutdown_delay_secs and settings.shutdown_delay_secs >= settings.exit_timeout_secs:
        raise StartupError("--shutdown-delay-secs is part of --exit-timeout-secs, and must be shorter")
    _check_cache(settings)
    for pattern in settings.allowed_urls:
        try:
            re.compile(pattern)
        except re.error as error:
            raise StartupError(f"--allowed-urls {pattern}: {error}") from None
    return settings


def _check_cache(settings: Settings) -> None:
    if settings.cache_config and not settings.cache_bytes:
        given = quoted(settings.cache_config)
        raise StartupError(f"--cache-config {given}: expected local,size=BYTES, such as local,size=67108864")
    if settings.cache_bytes and settings.cache_bytes > (limit_bytes := settings.memory_limit or memory_limit()) // 2:
        raise StartupError(f"--cache-config: the size may be at most half of --memory-limit ({limit_bytes} bytes)")


def _key(kind: KeyKind, given: dict[str, Any]) -> str:
    """Several, as a file may hold, have spaces between them."""
    key, path = given.get(f"{kind}_key"), given.get(f"{kind}_key_file")
    if path is not None:
        if key is not None:
            raise StartupError(f"give --{kind}-key or --{kind}-key-file, not both")
        return " ".join(read_key_file(kind, path))
    # click takes an empty variable for an unset one, but a secret that failed to expand must not open the server.
    if key is None and "" in (os.environ.get(f"EDGE_{kind.upper()}_KEY{suffix}") for suffix in ("", "_FILE")):
        key = ""
    if key is not None:
        check_key(kind, key)
    return key or ""
