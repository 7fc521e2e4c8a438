"""`nixl-connector speedtest`: a hand-off timed beside plain NIXL writes, on real hardware, with no vLLM."""
