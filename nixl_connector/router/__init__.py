"""`nixl-connector route`: the OpenAI API in front of prefill and decode engines."""
