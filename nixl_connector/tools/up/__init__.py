"""`nixl-connector up`: engines and a router on this host."""
