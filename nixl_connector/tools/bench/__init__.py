"""`nixl-connector bench`: this connector beside vLLM's built-in ones, in one run."""
