"""`nixl-connector route`: vLLM's HTTP API in front of prefill and decode engines.

A request enters at `app`. `dispatch` sends it as two legs, one to a prefill engine (the source of the KV) and
one to a decode engine (its target), and carries the ticket from the first to the second. `pool` picks the
engines, `health` and `stalls` watch them, and `fleet` keeps the list of them current.
"""
