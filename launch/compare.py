#!/usr/bin/env python3
"""Checks that a deployment answers as a lone engine does, on your own model, and that KV really moved.

    launch/compare.py --router localhost:8000 --decode 10.0.0.2:8200 --lone 10.0.0.3:8000

The lone engine may be one of the prefill engines: asked directly, it hands nothing off.
Needs only Python. The key, if the engines want one, is read from VLLM_API_KEY.
"""

import argparse
import json
import os
import random
import re
import sys
import time
import urllib.error
import urllib.request
import uuid

NEW_TOKENS = 8
WORDS = "amber basalt cedar delta ember fjord garnet harbour island juniper kestrel lagoon".split()  # noqa: SIM905
MOVED = re.compile(r'^vllm:prompt_tokens_by_source_total\{.*"external_kv_transfer".*\} (\S+)$', re.MULTILINE)


def base_url(text):
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")


def lengths(text):
    numbers = [int(word) for word in text.replace(",", " ").split()]
    if not numbers or not all(3 <= number <= 2**20 for number in numbers):
        raise argparse.ArgumentTypeError(f"give numbers from 3 to {2**20}")
    return numbers


def fetch(url, body=None):
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=600
        ) as answer:
            return answer.read().decode()
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read(500).decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"no answer from {url}: {error}")


def make_prompt(url, model, length):
    """Ends by repeating its start, so that the next tokens depend on KV from far back."""
    rng = random.Random(length)
    text = " ".join(f"{rng.choice(WORDS)} {rng.randrange(1000)}," for _ in range(length))
    tokens = json.loads(fetch(f"{url}/tokenize", {"model": model, "prompt": text}))["tokens"]
    repeated = min(8, length // 3)
    return tokens[: length - repeated] + tokens[1 : repeated + 1]


def generate(url, model, prompt, count):
    """For each new token: its id, and the log-probabilities of the likeliest ones by id."""
    body = {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    # A salt of its own keeps every prefix cache out of the comparison.
    body |= {"logprobs": 5, "return_tokens_as_token_ids": True, "cache_salt": uuid.uuid4().hex}
    logprobs = json.loads(fetch(f"{url}/v1/completions", body))["choices"][0]["logprobs"]
    return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))


def largest_gap(expected, actual):
    """Up to the first token that differs: rounding can break a near tie, and then the texts part."""
    gap = 0.0
    for (token, top), (actual_token, actual_top) in zip(expected, actual, strict=True):
        gap = max(gap, abs(top[token] - actual_top.get(token, -float("inf"))))
        if token != actual_token:
            break
    return gap


def tokens_moved(decode_urls):
    return round(sum(float(value) for url in decode_urls for value in MOVED.findall(fetch(f"{url}/metrics"))))


def compare(args, model, length):
    prompt = make_prompt(args.lone, model, length - 1)
    (first, _), *expected = generate(args.lone, model, prompt, NEW_TOKENS + 1)
    before = tokens_moved(args.decode)
    # A decode engine computes a prompt's last token as a decode step. So does the lone engine here.
    actual = generate(args.router, model, [*prompt, int(first.removeprefix("token_id:"))], NEW_TOKENS)
    deadline = time.monotonic() + 2  # Metrics can trail the answer.
    while (moved := tokens_moved(args.decode) - before) < length - 1 and time.monotonic() < deadline:
        time.sleep(0.1)
    gap = largest_gap(expected, actual)
    verdict = "DIFFERS" if gap > args.tolerance else "NOT MOVED" if moved < length - 1 else "ok"
    print(f"{length:>13} {moved:>12} {gap:>19.2e}  {verdict}", flush=True)
    return verdict == "ok"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--router", metavar="URL", type=base_url, required=True)
    add(
        "--decode",
        metavar="URL",
        type=base_url,
        required=True,
        action="append",
        help="repeat for each engine",
    )
    add("--lone", metavar="URL", type=base_url, required=True, help="same model and settings, no hand-off")
    add("--lengths", type=lengths, default="17,128,129,1000", help="in tokens (default: %(default)s)")
    add(
        "--tolerance",
        type=float,
        default=0.15,
        help="(default: %(default)s, for 16-bit; 0.001 suits float32)",
    )
    args = parser.parse_args()
    model = json.loads(fetch(f"{args.lone}/v1/models"))["data"][0]["id"]
    print("prompt tokens tokens moved largest logprob gap")
    results = [compare(args, model, length) for length in args.lengths]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
