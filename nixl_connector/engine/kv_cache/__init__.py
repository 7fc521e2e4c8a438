"""Reads vLLM's cache and model into the description that two engines compare and plan from."""
