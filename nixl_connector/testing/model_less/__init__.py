"""Engines without vLLM: the real hub, movers, save set and recv set, over a cache of tagged values."""
