"""The server's settings. The flags, their `EDGE_*` variables and the configuration page are all made from this."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MIB = 1024 * 1024
#: How a boolean may be written, in lower case.
BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


def _flag(description: str, metavar: str = "", *aliases: str, **bounds: Any) -> Meta:
    return Meta(description=description, extra={"metavar": metavar, "aliases": aliases}, **bounds)


def _port(description: str) -> Meta:
    return _flag(f"{description} 0 takes any free port.", "PORT", ge=0, le=65535)


class Settings(Struct, frozen=True, kw_only=True):
    model_repository: Annotated[tuple[str, ...], _flag("The same as a PATH.", "DIR", "model-store")] = ()
    model_control_mode: Annotated[
        Literal["none", "poll", "explicit"],
        _flag("`poll` follows changes to the files. `explicit` loads only what `--load-model` or an API call names."),
    ] = "none"
    enable_model_api: Annotated[bool, _flag("The same as `--model-control-mode explicit`.")] = False
    load_model: Annotated[tuple[str, ...], _flag("A model to load at start in explicit mode; `*` is all.", "NAME")] = ()
    repository_poll_secs: Annotated[float, _flag("How often poll mode looks.", "SECS", gt=0)] = 15
    max_loaded_models: Annotated[
        int, _flag("Most on-demand models (`minWorkers: 0`) loaded at once; 0 is no limit.", "N", ge=0)
    ] = 0
    allowed_urls: Annotated[
        tuple[str, ...], _flag("A pattern for whole URLs that a model may be registered from.", "REGEX")
    ] = ()
    max_archive_size: Annotated[int, _flag("Largest download or unpacked archive.", "BYTES", ge=1)] = 8192 * MIB
    state_dir: Annotated[
        str, _flag("For saved state, copies of models, spools and engines. Default: under `XDG_STATE_HOME`.", "DIR")
    ] = ""
    config_snapshots: Annotated[bool, _flag("Save what the APIs change, and restore it at start.")] = True

    host: Annotated[str, _flag("The address to listen on.", "ADDRESS")] = "127.0.0.1"
    http_port: Annotated[int, _port("Serves every HTTP route.")] = 8000
    grpc_port: Annotated[int, _port("Serves gRPC.")] = 8001
    metrics_port: Annotated[int, _port("Serves only metrics and health.")] = 8002
    http_address: Annotated[str, _flag("In place of `--host`, for HTTP.", "ADDRESS")] = ""
    grpc_address: Annotated[str, _flag("In place of `--host`, for gRPC.", "ADDRESS")] = ""
    metrics_address: Annotated[str, _flag("In place of `--host`, for the metrics port.", "ADDRESS")] = ""
    unix_socket: Annotated[str, _flag("Also serve HTTP and gRPC there, for callers on the same box.", "PATH")] = ""
    allow_client_shm: Annotated[
        bool, _flag("Let callers on the same box pass tensors in shared memory that they register.")
    ] = False
    allow_grpc: Annotated[bool, _flag("Open the gRPC port.")] = True
    allow_metrics: Annotated[bool, _flag("Open the metrics port.")] = True
    torchserve: Annotated[bool, _flag("Also open TorchServe's three ports, and keep its `ts_*` metrics.")] = False
    torchserve_inference_port: Annotated[int, _port("With `--torchserve`: predictions.")] = 8080
    torchserve_management_port: Annotated[int, _port("With `--torchserve`: management.")] = 8081
    torchserve_metrics_port: Annotated[int, _port("With `--torchserve`: metrics.")] = 8082
    id: Annotated[str, _flag("The server's name in its metadata.", "NAME")] = "edge"
    express: Annotated[bool, _flag("Answer infer calls in the express lane, ahead of the Litestar app.")] = True

    api_key: Annotated[str, _flag("Needed for inference and metadata.", "KEY")] = ""
    api_key_file: Annotated[str, _flag("API keys, one a line. It is read again when it changes.", "FILE")] = ""
    require_api_key: Annotated[bool, _flag("Do not start without an API key. The container image sets this.")] = False
    allowed_host: Annotated[
        tuple[str, ...], _flag("A host name, such as a proxy's, that a keyless loopback server answers to.", "NAME")
    ] = ()
    cors_origin: Annotated[
        tuple[str, ...], _flag("Pages from here, such as https://app.example, may call the inference routes.", "ORIGIN")
    ] = ()
    admin_key: Annotated[str, _flag("Needed for every change.", "KEY")] = ""
    admin_key_file: Annotated[str, _flag("Admin keys, in the same way.", "FILE")] = ""
    tls_cert: Annotated[str, _flag("A PEM chain, read again when it changes. Every port speaks TLS.", "FILE")] = ""
    tls_key: Annotated[str, _flag("Its PEM private key.", "FILE")] = ""

    http_max_input_size: Annotated[
        int, _flag("Largest request, after decompression; for gRPC too.", "BYTES", ge=1, le=2**31 - 1)
    ] = 64 * MIB
    max_connections: Annotated[int, _flag("Most HTTP connections.", "N", ge=1)] = 4096
    memory_limit: Annotated[
        int,
        _flag(
            "What the whole server may use. Default: the cgroup's limit, else the machine's memory.",
            "BYTES",
            ge=192 * MIB,
            le=2**50,
        ),
    ] = 0
    max_body_bytes: Annotated[
        int,
        _flag(
            "Most bytes of large bodies held at once; likewise for outputs and unsent replies. "
            "Default: a quarter of `--memory-limit`, up to 512 MiB.",
            "BYTES",
            ge=1,
        ),
    ] = 0
    max_queued_requests: Annotated[int, _flag("Most waiting requests, over all models.", "N", ge=1)] = 16384
    max_queued_bytes: Annotated[
        int,
        _flag(
            "Most bytes of waiting tensors; one model may hold half. "
            "Default: a quarter of `--memory-limit`, up to 1 GiB.",
            "BYTES",
            ge=1,
        ),
    ] = 0
    cache_config: Annotated[
        str, _flag("A response cache of that size, for the models that ask for it.", "local,size=BYTES")
    ] = ""
    http_read_timeout_secs: Annotated[
        float, _flag("Time for a request's headers, and longest stall of a body or a reply.", "SECS", gt=0)
    ] = 10
    http_idle_timeout_secs: Annotated[float, _flag("How long an idle connection stays open.", "SECS", gt=0)] = 75

    strict_readiness: Annotated[bool, _flag("Ready only while every model is. If false, while any is.")] = True
    recovery_stable_secs: Annotated[
        float, _flag("How long a replacement worker must stay up to count as recovered.", "SECS", ge=0)
    ] = 30
    shutdown_delay_secs: Annotated[
        float, _flag("After SIGTERM, how long to keep serving while not ready.", "SECS", ge=0)
    ] = 0
    exit_timeout_secs: Annotated[float, _flag("Longest shutdown, the delay included.", "SECS", ge=0)] = 30

    log_format: Annotated[Literal["text", "json"], _flag("How the log, on standard error, is written.")] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _flag("The least that is logged.")] = "info"
    access_log: Annotated[bool, _flag("Log every call.")] = False
    slow_request_ms: Annotated[
        float, _flag("Log a request that takes longer, with its stages; 0 logs none.", "MS", ge=0)
    ] = 0
    trace_config: Annotated[
        tuple[str, ...], _flag("A trace setting, as in Triton. The `OTEL_*` variables work too.", "KEY=VALUE")
    ] = ()

    payload_processor: Annotated[tuple[str, ...], _flag("Where copies of requests and replies go.", "URI")] = ()
    payload_header: Annotated[tuple[str, ...], _flag("A request header that payloads carry.", "NAME")] = ()
    payload_interval_secs: Annotated[float, _flag("How often processors get their payloads.", "SECS", gt=0)] = 0.5
    payload_buffer_calls: Annotated[int, _flag("Most calls that wait for one processor.", "N", ge=1)] = 4096
    payload_buffer_bytes: Annotated[int, _flag("Most bytes that wait for one processor.", "BYTES", ge=1)] = 64 * MIB

    @property
    def cache_bytes(self) -> int:
        """0 if `cache_config` is empty or malformed."""
        size = re.fullmatch(r"\s*local\s*,\s*size\s*=\s*([0-9]{1,18})\s*", self.cache_config)
        return int(size[1]) if size else 0
