"""What an operator meets on a busy fleet. Each scenario only observes, so both connectors can run it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.e2e.fleet import HttpError, eventually, frozen, random_prompt
from tests.e2e.under_load.site import long_step, paused, process_of

TOKENS = 300
PREFIX_TOKENS = 4000
GIVE_UP_S = 60


class Served(NamedTuple):
    sent: int
    answered: int
    with_kv: int

    def __str__(self):
        return f"{self.answered} of {self.sent} answered, {self.with_kv} with P's KV"


def is_answered(send, *arguments):
    try:
        return bool(send(*arguments, max_tokens=2)["choices"][0]["logprobs"]["token_logprobs"])
    except (HttpError, TimeoutError):
        return False


def timed(call, *arguments):
    began = time.monotonic()
    return call(*arguments), time.monotonic() - began


def hand_off(p, d, prompt, **fields):
    """The two legs in turn, as a sequential router sends them."""
    return d.complete(prompt, p.prefill(prompt), **fields)


def served(decoder, loaded_before, answers):
    answered = sum(answer.result() for answer in answers)
    time.sleep(0.5)  # An engine publishes its metrics just after the answer.
    return Served(len(answers), answered, int(decoder.loaded_tokens.peek() - loaded_before) // (TOKENS - 1))


def burst_during_a_step(site, router, engine, step_s):
    """Forty requests, twice what P's cache holds, come during one step of the engine."""
    before = site.strict.loaded_tokens.peek()
    with ThreadPoolExecutor(40) as pool:
        with long_step(engine):
            answers = [pool.submit(is_answered, router.complete, random_prompt(TOKENS)) for _ in range(40)]
            time.sleep(step_s)
        return served(site.strict, before, answers)


def sick_decoder(site, sickness, sick, healthy):
    """Requests for one decoder fill P's cache. Returns how the other fares, its wait, and how they do."""
    before, healthy_before = sick.loaded_tokens.peek(), healthy.loaded_tokens.peek()
    with ThreadPoolExecutor(23) as pool:
        with sickness(sick):
            began = time.monotonic()
            own = [pool.submit(is_answered, hand_off, site.p, sick, random_prompt(TOKENS)) for _ in range(22)]
            eventually(lambda: site.p.metric("vllm:kv_cache_usage_perc").peek() > 0.9, True, GIVE_UP_S)
            bystander = pool.submit(is_answered, hand_off, site.p, healthy, random_prompt(TOKENS))
            sent_at = time.monotonic()
            bystander.result()
            waits_s = time.monotonic() - sent_at, time.monotonic() - began
        return served(healthy, healthy_before, [bystander]), waits_s, served(sick, before, own)


def frozen_prefiller(site):
    """Three decode legs in turn, whose P froze after their prefills. Returns each one's fate and wait."""
    prompts = [random_prompt(TOKENS) for _ in range(3)]
    tickets = [site.p.prefill(prompt) for prompt in prompts]

    def send(prompt, ticket, **fields):
        body = {"prompt": prompt, "logprobs": 1, "kv_transfer_params": ticket, **fields}
        return site.lenient.post("/v1/completions", body, timeout_s=GIVE_UP_S)

    with frozen(site.p):
        return [timed(is_answered, send, *leg) for leg in zip(prompts, tickets, strict=True)]


def token_cost_s(decoder, tokens=300):
    """What one token of a lone request takes."""
    return timed(lambda: decoder.complete(random_prompt(5), max_tokens=tokens))[1] / tokens


def queue_on_the_prefiller(site, requests):
    """They share a prefix that D has cached. Returns the cost of a token on D without them, and with them."""
    prefix = random_prompt(PREFIX_TOKENS)
    site.route.complete([*prefix, 1])
    idle, legs = token_cost_s(site.strict), []
    with paused(site.p):
        try:
            for _ in range(requests):
                legs.append(site.route.send("/v1/completions", {"prompt": prefix + random_prompt(40)}))
            servers = [process_of(engine, "APIServer") for engine in (site.p, site.strict)]
            eventually(lambda: max(server.cpu_percent(1) for server in servers) < 20, True, 10 * GIVE_UP_S)
            waiting = int(site.strict.metric("vllm:num_requests_waiting").peek())
            return idle, token_cost_s(site.strict), waiting
        finally:
            for leg in legs:
                leg.close()


def cached_tokens(router, prompt, *, stream):
    body = {"prompt": prompt, "max_tokens": 2, "stream": stream}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    with router.open("/v1/completions", body) as response:
        answers = [
            line.removeprefix(b"data: ") for line in response.read().splitlines() if b'"usage":{' in line
        ]
    return (json.loads(answers[-1])["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def usage(site, router, *, stream):
    """`cached_tokens` for a new prompt, and for one whose first 320 tokens only P has seen."""
    prefix = random_prompt(320)
    site.p.complete([*prefix, 1])
    prompts = random_prompt(530), prefix + random_prompt(210)
    return [cached_tokens(router, prompt, stream=stream) for prompt in prompts]
