"""Engines without vLLM: the real control thread, worker agents, save set and recv set, over a cache of tagged values."""
