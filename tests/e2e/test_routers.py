"""One pair of official engines, started as shipped by `up` from a git install, behind every kind of router.

They spawn their own processes, and the connector's settings are its defaults but for EXTRA_CONFIG.
"""

import contextlib
import json
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest

from nixl_connector.tools.client import fetch, loaded_tokens, total
from nixl_connector.tools.host import cpu_environment, free_port
from nixl_connector.tools.process import Server, wait_healthy
from tests.e2e.fleet import FLAGS, arguments, model
from tests.support import vllms
from tests.support.installs import LAUNCH, run
from tests.support.routers import llm_d_legs
from tests.unit.router.mocks import RoutedMocks, eventually

pytestmark = [pytest.mark.engines, pytest.mark.slow]

PROMPT = list(range(1000, 1300))
STORY = "Tell me about " + ", ".join(f"island {number}" for number in range(80))
EXTRA_CONFIG = {"allowed_peers": ["127.0.0.1/32"], "bidirectional_kv_xfer": True}
# What vLLM's example proxy, vllm-router, llm-d, Dynamo and Ray Serve all send to the prefill engine.
PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}


@pytest.fixture(scope="module")
def fleet(from_git, tmp_path_factory):
    logs, port = tmp_path_factory.mktemp("logs"), free_port()
    options = ["--router", "vllm-router", "--demo", "--port", port, "--log-dir", logs]
    options += ["--gpus", "0,1", "--", *arguments(FLAGS)]  # Both are the stand-in.
    options += ["--kv-transfer-config", json.dumps({"kv_connector_extra_config": EXTRA_CONFIG})]
    command = from_git.command("nixl-connector", "up", model(), *options)
    env = from_git.env | cpu_environment() | vllms.serving_environment(vllms.NEWEST)
    with contextlib.ExitStack() as stack:
        up = stack.enter_context(
            Server("up", command, url=f"http://127.0.0.1:{port}", log=logs / "up", env=env)
        )
        eventually(lambda: up.raise_if_dead() or "Serving the" in up.log.read_text(), 500)
        p, d = (
            re.search(rf"{side}-0 +ready .* at (\S+)", up.log.read_text())[1]
            for side in ("prefill", "decode")
        )
        for url in (p, d):
            assert json.loads(fetch(f"{url}/version")) == {"version": vllms.NEWEST}
        port = free_port()
        command = from_git.command("nixl-connector", "route", "--prefill", p, "--decode", d, "--port", port)
        url = f"http://127.0.0.1:{port}"
        ours = Server("route", [*command, "--enable-admin"], url=url, log=logs / "route", env=env)
        wait_healthy([stack.enter_context(ours)], 60)
        yield SimpleNamespace(p=p, d=d, vllm_router=up.url, ours=ours.url)


def tokens_received(url):
    return loaded_tokens(fetch(f"{url}/metrics"))


@contextlib.contextmanager
def receiving(url):
    """Asserts that the engine receives `.tokens` tokens, which the body sets. It cannot check for none."""
    before, expected = tokens_received(url), SimpleNamespace(tokens=None)
    yield expected
    eventually(lambda: tokens_received(url) != before)
    assert tokens_received(url) - before == expected.tokens


def completion():
    body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 1}
    return body | {"cache_salt": uuid.uuid4().hex}


def logprobs(url, body, headers=None):
    answer = json.loads(fetch(f"{url}/v1/completions", body, headers))
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def prefill(fleet, body):
    leg = body | {"max_tokens": 1, "min_tokens": 1, "stream": False, "kv_transfer_params": PREFILL_PARAMS}
    return json.loads(fetch(f"{fleet.p}/v1/completions", leg))["kv_transfer_params"]


@pytest.fixture(scope="module")
def lone(fleet):
    return pytest.approx(logprobs(fleet.p, completion()), abs=1e-3)


@pytest.mark.parametrize("router", ["vllm_router", "ours"])
def test_output_matches_a_lone_engine(fleet, router):
    options = ["--router", getattr(fleet, router), "--decode", fleet.d, "--lone", fleet.p]
    table = run(sys.executable, LAUNCH / "compare.py", *options, "--tolerance", "0.001")
    assert [line.split()[1] for line in table.splitlines()[1:]] == ["16", "127", "128", "999"]


@pytest.mark.parametrize(
    "carry",
    [
        pytest.param(lambda ticket: ticket, id="vLLM's proxy, Dynamo and Ray Serve: whole"),
        pytest.param(
            lambda ticket: json.loads(json.dumps(ticket), parse_int=float) | {"added": {"by": "the router"}},
            id="llm-d: through a Go map",
        ),
        pytest.param(
            lambda ticket: {key: value for key, value in ticket.items() if key != "remote_signature"},
            id="llm-d: only the fields it knows",
        ),
    ],
)
def test_sequential_routers(fleet, lone, carry):
    body = completion()
    with receiving(fleet.d) as expected:
        assert logprobs(fleet.d, body | {"kv_transfer_params": carry(prefill(fleet, body))}) == lone
        expected.tokens = len(PROMPT) - 1


def test_a_push_router_that_builds_the_ticket_from_its_own_flags(fleet, lone):
    known = prefill(fleet, completion())
    flags = {key: known[key] for key in ("remote_engine_id", "remote_host", "remote_port")}
    body, header = completion(), {"X-Request-Id": "shared"}
    params = flags | {"do_remote_prefill": True, "do_remote_decode": False, "tp_size": 1, "pp_size": 1}
    params |= {"remote_request_id": "shared", "transfer_id": "shared"}
    with receiving(fleet.d) as expected, ThreadPoolExecutor() as pool:
        answer = pool.submit(logprobs, fleet.d, body | {"kv_transfer_params": params}, header)
        leg = body | {"max_tokens": 1, "stream": True, "kv_transfer_params": PREFILL_PARAMS}
        fetch(f"{fleet.p}/v1/completions", leg, header)
        assert answer.result() == lone
        expected.tokens = len(PROMPT) - 1


def test_llm_ds_concurrent_mode(fleet, lone):
    for_p, for_d = llm_d_legs(str(uuid.uuid4()), prefill(fleet, completion())["remote_port"])
    body = completion()
    with receiving(fleet.d) as expected, ThreadPoolExecutor() as pool:
        answer = pool.submit(logprobs, fleet.d, body | {"kv_transfer_params": for_d})
        fetch(f"{fleet.p}/v1/completions", body | {"max_tokens": 1, "kv_transfer_params": for_p})
        assert answer.result() == lone
        expected.tokens = len(PROMPT) - 1


@pytest.fixture
def client(fleet):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{fleet.ours}/v1", api_key="-", max_retries=0, http_client=http_client
    ) as client:
        yield client


def chat(client, messages, salt=None, **options):
    extra = {"cache_salt": salt or uuid.uuid4().hex, "ignore_eos": True}
    options = {"max_completion_tokens": 4, "temperature": 0, "extra_body": extra} | options
    return client.chat.completions.create(model="tiny", messages=messages, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_our_router_with_chat_and_responses(fleet, client, stream):
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with receiving(fleet.d) as expected:
        answer = chat(client, [{"role": "user", "content": STORY}], **streaming)
        usage = list(answer)[-1].usage if stream else answer.usage
        assert usage.completion_tokens == 4
        expected.tokens = usage.prompt_tokens - 1
    with receiving(fleet.d) as expected:
        salt = {"cache_salt": uuid.uuid4().hex}
        answer = client.responses.create(
            model="tiny", input=STORY, max_output_tokens=4, stream=stream, extra_body=salt
        )
        expected.tokens = (list(answer)[-1].response if stream else answer).usage.input_tokens - 1


@pytest.mark.parametrize(
    ("path", "body", "prompts"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": STORY}], "max_tokens": 3}, 1),
        ("/invocations", {"prompt": PROMPT, "max_tokens": 3}, 1),
        ("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": {"max_tokens": 3}}, 1),
        (
            "/v1/chat/completions/batch",
            {"messages": [[{"role": "user", "content": text + STORY}] for text in "AB"], "max_tokens": 3},
            2,
        ),
    ],
)
def test_our_router_with_vllms_other_routes(fleet, path, body, prompts):
    def computed_on_d():
        return total(
            fetch(f"{fleet.d}/metrics"), "vllm:prompt_tokens_by_source_total", source="local_compute"
        )

    for stream in (False, True)[: 3 - prompts]:  # A batch cannot be streamed.
        before, received = computed_on_d(), tokens_received(fleet.d)
        answer = fetch(
            fleet.ours + path, body | {"model": "tiny", "stream": stream, "cache_salt": uuid.uuid4().hex}
        )
        assert '"error"' not in answer
        assert "remote_host" not in answer
        eventually(lambda: tokens_received(fleet.d) >= received + 200 * prompts)  # noqa: B023
        assert computed_on_d() - before == prompts


def test_our_router_brings_a_conversation_back_to_the_prefill_engine(fleet, client):
    messages, salt = [{"role": "user", "content": STORY}], uuid.uuid4().hex
    first = chat(client, messages, salt)
    assert first.kv_transfer_params is None
    # Or its own cache would hold the first turn.
    assert json.loads(fetch(f"{fleet.p}/reset_prefix_cache?reset_running_requests=true", {}))["success"]
    before = tokens_received(fleet.p)
    chat(
        client,
        [*messages, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}],
        salt,
    )
    eventually(lambda: tokens_received(fleet.p) > before)
    assert 128 <= tokens_received(fleet.p) - before <= first.usage.total_tokens


def test_our_router_passes_on_the_engines_refusal(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        chat(client, [{"role": "user", "content": STORY * 20}], stream=True)


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("api", ["completions", "chat", "responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_our_router_hides_the_real_engines_failed_load(fleet, api, stream, caplog):
    """A mock prefill engine replays a ticket that is no good for this prompt."""
    ticket = prefill(fleet, completion())
    with contextlib.closing(RoutedMocks()) as routed:
        routed.start(
            decode_url=fleet.d, prepare=lambda engine: setattr(engine, "ticket", lambda seen: ticket)
        )
        salted = {"cache_salt": uuid.uuid4().hex, "temperature": 0}
        limit = {"max_output_tokens" if api == "responses" else "max_tokens": 4}
        assert routed.ask(api, stream, model="tiny", extra_body=salted | limit, text=STORY)
    assert caplog.text.count("again without a ticket") == 1


def test_our_router_hides_a_failed_load_from_anthropics_clients(fleet, caplog):
    ticket = prefill(fleet, completion())
    with contextlib.closing(RoutedMocks()) as routed:
        routed.start(
            decode_url=fleet.d, prepare=lambda engine: setattr(engine, "ticket", lambda seen: ticket)
        )
        client = anthropic.Anthropic(base_url=routed.url, api_key="-", max_retries=0)
        messages = [{"role": "user", "content": uuid.uuid4().hex + STORY}]
        with client, client.messages.stream(model="tiny", max_tokens=4, messages=messages) as stream:
            assert stream.get_final_message().usage.output_tokens == 4
    assert caplog.text.count("again without a ticket") == 1


def test_our_router_commands_the_whole_fleet(fleet, lone):
    for path, body in [
        ("pause", {"mode": "keep"}),
        ("update_weight_version", {"new_version": "step-2"}),
        ("reset_prefix_cache", {"reset_running_requests": True}),
        ("resume", {}),
    ]:
        report = json.loads(fetch(f"{fleet.ours}/{path}", body))
        assert [engine["success"] for engine in report["engines"]] == [True, True], report
    with receiving(fleet.d) as expected:
        assert logprobs(fleet.ours, completion()) == lone
        expected.tokens = len(PROMPT) - 1
