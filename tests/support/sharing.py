"""The settings of engines that share prefixes in a test."""

# Neither the deadline nor the cost test may depend on this host's speed.
SHARING = {"share_prefixes": True, "prefix_lookup_timeout": 30, "always_load_prefixes": True}
