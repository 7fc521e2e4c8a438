"""Engines without vLLM: the real scheduler core, control thread and worker agents, over tagged KV."""
