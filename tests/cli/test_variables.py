"""Which unknown variables stop the start."""

import pytest

from edge.cli.variables import check_variables
from edge.core.errors import StartupError


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("EDGE_APIKEY", "EDGE_API_KEY"),
        ("edge_api_key", "EDGE_API_KEY"),
        ("EDGE-API-KEY", "EDGE_API_KEY"),
        ("EDGE_API_KEYS", "EDGE_API_KEY"),
        ("EDGE_API_KYE", "EDGE_API_KEY"),
        ("EDGE_API_KEYFILE", "EDGE_API_KEY_FILE"),
        ("EDGE_ADMN_KEY", "EDGE_ADMIN_KEY"),
        ("EDGE_API_KEY_PATH", "EDGE_API_KEY_FILE"),
        ("EDGE_KEY", "EDGE_API_KEY"),
        ("EDGE_API_TOKEN", "EDGE_API_KEY"),
        ("EDGE_AUTH_TOKENS", "EDGE_API_KEY"),
        ("EDGE_PASSWORD", "EDGE_API_KEY"),
        ("EDGE_ADMIN_TOKEN", "EDGE_ADMIN_KEY"),
        ("EDGE_ADMINSECRET_FILE", "EDGE_ADMIN_KEY_FILE"),
        ("EDGE_TLS_CERTIFICATE", "EDGE_TLS_CERT"),
        ("EDGE_SSL_KEYFILE", "EDGE_TLS_KEY"),
        ("EDGE_HSOT", "EDGE_HOST"),
        ("EDGE_TLS_CRT", "EDGE_TLS_CERT"),
        ("EDGE_PAYLOAD_PROCESSORS", "EDGE_PAYLOAD_PROCESSOR"),
    ],
)
def test_a_near_miss_is_told_what_was_meant(name, meant):
    with pytest.raises(StartupError, match=f"'{name}'.* {meant}\\?"):
        check_variables({name: "1"})


def test_the_variables_of_kubernetes_and_of_other_programs_are_left_alone():
    addresses = dict.fromkeys(("EDGE_PORT", "EDGE_PORT_8000_TCP", "EDGE_HTTPS_PORT"), "tcp://10.0.0.1:8000")
    names = """
        EDGE_SERVICE_HOST EDGE_SERVICE_PORT EDGE_SERVICE_PORT_HTTP EDGE_PORT_8000_TCP_PORT EDGE_METRICS_SERVICE_PORT
        EDGE_TORCHSERVE_INFERENCE_SERVICE_PORT EDGE_TORCHSERVE_MANAGEMENT_PORT_80_TCP
        EDGE_URL EDGE_CA_CERT EDGE_MODEL_STORE EDGE_LISTEN EDGE_SERVER_1 EDGE_DB_HOST EDGEDB_TLS_KEY
        EDGE_DB_PASSWORD EDGE_PATH EDGE_SERVER EDGE_API_KEY_SERVICE_HOST EDGE_AUTH_SERVICE_PORT EDGE_TOKEN_PORT_80_TCP
    """
    with pytest.raises(StartupError) as caught:
        check_variables(addresses | dict.fromkeys([*names.split(), "EDGE_APIKEY"], "1"))
    assert str(caught.value) == "the variable 'EDGE_APIKEY' is not one of Edge's; did you mean EDGE_API_KEY?"
