import logging

import pytest

from nixl_connector import hosts
from nixl_connector.config import Settings, TransferPath, read_settings, read_trust
from nixl_connector.errors import SetupError
from nixl_connector.log import log
from nixl_connector.transport.control.address import read_side_channel
from nixl_connector.trust import Address

SECRET = {"NIXL_CONNECTOR_SECRET": "s" * 16}
HOST, PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])  # vLLM's logger passes nothing on to the root.
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """A stand-in for the resolver and the routes."""
    known = {"p.example": ["127.0.1.1", "10.0.0.7"], "myself": ["127.0.1.1"], "ip6-localhost": ["::1"]}
    monkeypatch.setattr(hosts, "resolve", lambda host: known.get(host, []))
    monkeypatch.setattr(hosts, "public_address", lambda environ: environ.get("VLLM_HOST_IP", "10.0.0.9"))


def side_channel(environ, dp_rank=0, **extra):
    settings = read_settings(extra)
    where = read_side_channel(settings, read_trust(settings, environ), environ, dp_rank)
    return str(where.advertised), str(where.bind), where.port_is_default


@pytest.mark.parametrize(
    ("key", "spellings", "value"),
    [
        ("verify", [True, 1, "true", "True", " yes ", "on"], True),
        ("enforce_handshake_compat", [False, 0, "false", "OFF", "no"], False),
        ("transfer_path", ["staged", " Staged"], TransferPath.STAGED),
        ("kv_load_timeout", [90, 90.0, "90", "90.", "90s", "90 sec", "90 seconds", "1.5m", "9e1"], 90),
        ("kv_load_timeout", ["2 mins", "120 secs", "2 Minutes"], 120),
        ("engine_ttl", ["1hr", "1 hour"], 3600),
        ("kv_grace_period", [0.25, ".25", "250ms"], 0.25),
        ("kv_lease_duration", [None], 30),
        ("staging_bytes", [2**30, "1GiB", "1g", "1Gi", "1024 MiB", "1_073_741_824"], 2**30),
        ("staging_bytes", ["1GB", 1e9], 10**9),
        ("num_threads", [4, 4.0, "4"], 4),
        ("backends", [["UCX", "GDS"], "ucx,gds", "UCX, GDS", "UCX GDS"], ("UCX", "GDS")),
        ("ucx_backend_params", [{"a": 2, "b": True}], {"a": "2", "b": "true"}),
        ("model_id", [7, " 7"], "7"),
        ("side_channel_bind", ["0.0.0.0:7000", ":7000", 7000], Address("0.0.0.0", 7000)),
        ("side_channel_bind", ["::", "[::]"], Address("::", 0)),
    ],
)
def test_values_as_people_type_them(key, spellings, value):
    assert [getattr(read_settings({key: typed}), key) for typed in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"verify": "maybe"}, "verify in kv_connector_extra_config is 'maybe'. It must be true or false."),
        ({"transfer_path": "fast"}, "one of auto, direct, staged, host"),
        ({"kv_load_timeout": 0}, "seconds from 0.5 to"),
        ({"kv_load_timeout": float("nan")}, "seconds from 0.5 to"),
        ({"kv_load_timeout": "2 weeks"}, "with a unit: ms, s, m, h or d"),
        ({"kv_lease_duration": True}, "seconds from 0.5 to"),
        ({"staging_bytes": 512}, 'such as "512MiB"'),
        ({"num_threads": 1.5}, "a whole number from 0 to 256"),
        ({"backends": []}, "is empty"),
        ({"allowed_peers": "10.0.0.300"}, 'such as "10.0.0.0/8"'),
        ({"side_channel_bind": "tcp://0.0.0.0:1"}, "without a scheme"),
        ('{"verify": true}', "must be a JSON object"),
    ],
)
def test_a_bad_value_says_what_is_wanted(extra, message):
    with pytest.raises(SetupError) as error:
        read_settings(extra)
    assert message in str(error.value)


def test_the_built_in_connectors_keys_are_honoured(logged):
    extra = {
        "backends": ("LIBFABRIC",),
        "num_threads": 2,
        "ucx_backend_params": {"a": "b"},
        "kv_lease_duration": 60,
        "engine_ttl": 0,
        "enforce_handshake_compat": False,
        "bidirectional_kv_xfer": True,
        "kv_recompute_threshold": 128,
        "decoder_kv_blocks_ttl": 600,
    }
    assert (read_settings(extra), logged.messages) == (Settings(**extra), [])


@pytest.mark.parametrize("key", ["transfer_mode", "push_registration_timeout", "mamba_checkpoint_backoff"])
def test_the_rest_of_them_are_explained(logged, key):
    assert read_settings({key: 1}) == Settings()
    assert logged.messages[0].startswith(f"{key} no longer applies: ")


def test_an_unknown_key_suggests_the_nearest(logged):
    assert read_settings({"KV_LOAD_TIMOUT": 1}) == Settings()
    assert logged.messages == ["Ignoring the unknown key 'KV_LOAD_TIMOUT'. Did you mean 'kv_load_timeout'?"]


@pytest.mark.parametrize(
    ("key", "remedy"),
    [
        ("kv_load_failure_policy", "Move it up a level"),
        ("kv_role", "Move it up a level"),
        ("kv_failure_policy", "kv_load_failure_policy is no key of kv_connector_extra_config. Move it up"),
        ("kv_port", "Move it up a level"),
        ("colour", "lists the keys"),
        ("NIXL_CONNECTOR_SECRET", "Set the environment variable NIXL_CONNECTOR_SECRET"),
    ],
)
def test_a_key_that_belongs_elsewhere_says_where(logged, key, remedy):
    assert read_settings({key: "hunter2"}) == Settings()
    assert remedy in logged.text and "hunter2" not in logged.text


def test_a_long_grace_period_still_lengthens_the_wait_for_a_prefill_leg():
    given = [
        {"kv_grace_period": 1},
        {"kv_grace_period": 60},
        {"kv_grace_period": 60, "kv_arrival_timeout": 5},
    ]
    assert [read_settings(extra).kv_arrival_timeout for extra in given] == [10, 60, 5]


def test_secrets_are_separated_by_commas():
    trust = read_trust(Settings(), {"NIXL_CONNECTOR_SECRET": f"{'n' * 16}, {'o' * 16}\n"})
    assert trust.secrets == (b"n" * 16, b"o" * 16)


def test_a_short_secret_is_refused_without_being_shown():
    with pytest.raises(SetupError, match="at least 16 characters") as error:
        read_trust(Settings(), {"NIXL_CONNECTOR_SECRET": "hunter2"})
    assert "hunter2" not in str(error.value)


def test_the_side_channel():
    assert side_channel({}) == ("127.0.0.1:5600", "127.0.0.1:5600", True)
    assert side_channel({HOST: "::1", PORT: "7000"}, dp_rank=2) == ("[::1]:7002", "[::1]:7002", False)
    assert side_channel({HOST: "10.0.0.7"}, insecure=True) == ("10.0.0.7:5600", "10.0.0.7:5600", True)
    behind_nat = side_channel({HOST: "p.example"} | SECRET, dp_rank=1, side_channel_bind="0.0.0.0:7000")
    assert behind_nat == ("p.example:5601", "0.0.0.0:7001", False)


@pytest.mark.parametrize(
    ("environ", "advertised", "bind"),
    [
        ({HOST: "0.0.0.0"}, "127.0.0.1", "127.0.0.1"),
        ({HOST: "[::]"}, "127.0.0.1", "127.0.0.1"),
        ({HOST: "0.0.0.0"} | SECRET, "10.0.0.9", "0.0.0.0"),
        ({HOST: "*"} | SECRET, "10.0.0.9", "0.0.0.0"),
        ({HOST: "::"} | SECRET, "10.0.0.9", "[::]"),
        ({HOST: "0.0.0.0", "VLLM_HOST_IP": "fd00::7"} | SECRET, "[fd00::7]", "[::]"),
        ({HOST: "myself"}, "127.0.1.1", "127.0.1.1"),
        ({HOST: "ip6-localhost"}, "[::1]", "[::1]"),
        ({HOST: "::ffff:127.0.0.1"}, "127.0.0.1", "127.0.0.1"),
        ({HOST: "P-0.pool.svc."} | SECRET, "p-0.pool.svc.", "p-0.pool.svc."),
    ],
)
def test_hosts_as_people_set_them(environ, advertised, bind):
    assert side_channel(environ)[:2] == (f"{advertised}:5600", f"{bind}:5600")


@pytest.mark.parametrize(
    ("environ", "extra", "message"),
    [
        ({HOST: "10.0.0.7"}, {}, "NIXL_CONNECTOR_SECRET is not set"),
        ({}, {"side_channel_bind": "0.0.0.0"}, "NIXL_CONNECTOR_SECRET is not set"),
        ({}, {"allowed_peers": "10.0.0.0/8"}, "NIXL_CONNECTOR_SECRET is not set"),
        ({HOST: "p.example"}, {}, "NIXL_CONNECTOR_SECRET is not set"),
        ({HOST: "unknown.example"}, {}, "NIXL_CONNECTOR_SECRET is not set"),
        ({}, {"allowed_peers": "*.example"}, "NIXL_CONNECTOR_SECRET is not set"),
        ({PORT: "65535"}, {}, "from 1 to 65534"),
        ({}, {"side_channel_bind": "localhost:65535"}, "from 1 to 65534"),
    ],
)
def test_a_side_channel_that_is_unsafe_or_useless(environ, extra, message):
    with pytest.raises(SetupError, match=message):
        side_channel(environ, dp_rank=1, **extra)
