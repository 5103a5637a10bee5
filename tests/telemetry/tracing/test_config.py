"""What flags and variables turn on, and which requests are then chosen."""

from types import SimpleNamespace

import pytest

from edge.api.trace_settings import TraceRoutes
from edge.core.errors import BadRequest, Forbidden, StartupError
from edge.core.settings import Settings
from edge.telemetry.tracing.config import Sampling, TraceConfig, read_config
from edge.telemetry.tracing.rules import Rules

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


def ratio(argument, sampler="parentbased_traceidratio"):
    return ENDPOINT | {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": argument}


@pytest.mark.parametrize(
    ("flags", "variables", "traced", "warns"),
    [
        ([], {}, 0, False),
        ([], {"OTEL_SERVICE_NAME": "box"}, 0, False),
        ([], ENDPOINT, 1000, False),
        ([], {"OTEL_TRACES_EXPORTER": "otlp"}, 1000, False),
        ([], ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, 0, False),
        ([], ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, 0, False),
        ([], ENDPOINT | {"OTEL_TRACES_EXPORTER": "zipkin"}, 0, True),
        ([], ratio("0.01"), 10, False),
        ([], ratio("0.4", "traceidratio"), 400, False),
        ([], ratio("0"), 0, False),
        ([], ratio("1%"), 1000, True),
        ([], ratio("0.01", "xray"), 1000, True),
        (["rate=100"], ratio("0.5"), 10, False),
        (["level=OFF"], ENDPOINT, 0, False),
        (["mode=triton"], ENDPOINT, 0, False),
        (["mode=opentelemetry"], {}, 0, False),
        (["mode=opentelemetry", "level=TIMESTAMPS"], {}, 1, False),
    ],
)
def test_how_many_requests_in_a_thousand_are_traced(flags, variables, traced, warns):
    config = read_config(flags, variables)
    rule = Rules(config).of("model")
    assert (sum(rule.is_on and rule.is_due() for _ in range(1000)), bool(config.warnings)) == (traced, warns)


def test_tritons_keys_become_the_sdks_variables():
    keys = ["url=localhost:4318/v1/traces", "bsp_schedule_delay=7", "resource=a=b=c"]
    config = read_config(["mode=opentelemetry", *(f"opentelemetry,{key}" for key in keys)], {})
    assert config.resource == {"a": "b=c"}
    assert config.variables == {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://localhost:4318/v1/traces",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "7",
    }


@pytest.mark.parametrize(
    ("flag", "fragment"),
    [
        ("rate", "expected KEY=VALUE"),
        ("speed=1", "triton,file"),
        ("mode=jaeger", "expected triton or opentelemetry"),
        ("rate=-1", "Unable to parse 'trace_rate'"),
        ("level=TIMESTAMPS", "trace file name is not given"),
        ("triton,file={}/absent/trace.json", "missing or cannot be written"),
        ("triton,file={}", "must be a plain file"),
        ("opentelemetry,resource=a", "resource=KEY=VALUE"),
        ("opentelemetry,bsp_max_queue_size=many", "expected an integer"),
    ],
)
def test_a_mistake_in_a_flag_stops_the_start(tmp_path, flag, fragment):
    with pytest.raises(StartupError, match=fragment):
        read_config([flag.format(tmp_path)], {})


def test_models_share_the_servers_count_unless_they_have_their_own():
    rules = Rules(TraceConfig(sampling=Sampling(trace_count=5), file="trace.json"))
    rules.change("a", {"trace_level": ["TIMESTAMPS"]})
    rules.change("b", {"trace_count": ["9"]})
    rules.of("a").allowance.left -= 1
    rules.of("b").allowance.left -= 1
    rules.change("", {"trace_rate": ["3"]})
    assert [rules.show(name)["trace_count"] for name in ("", "a", "b")] == ["4", "4", "8"]
    with pytest.raises(BadRequest, match="sample rate must be non-zero"):
        rules.change("", {"trace_rate": ["0"]})
    assert (rules.is_on, rules.show("a")["trace_rate"]) == (True, "3")
    rules.change("a", {"trace_level": []})
    assert not rules.is_on


@pytest.mark.parametrize("open_port", ["http_address", "grpc_address"])
def test_a_network_cannot_change_the_settings_without_an_admin_key(open_port):
    addresses = {"http_address": "127.0.0.1", "grpc_address": "127.0.0.1", open_port: "0.0.0.0"}
    routes = TraceRoutes(SimpleNamespace(settings=Settings(api_key="key", **addresses), tracer=None))
    with pytest.raises(Forbidden, match="--admin-key"):
        routes.apply("", {"trace_level": ["TENSORS"]})
