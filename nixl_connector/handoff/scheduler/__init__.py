"""Runs on the thread of vLLM's scheduler: the save set, the recv set, and the core that drives both."""
