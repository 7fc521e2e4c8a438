"""`nixl-connector route`: the OpenAI API in front of prefill and decode engines.

A request enters at `app`. `dispatch` sends it as two legs, one to a prefill engine (the source of the KV) and
one to a decode engine (its target), and carries the ticket from the first to the second.
"""
