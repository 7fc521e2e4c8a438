"""`nixl-connector doctor`: why a link is slow or broken, and what to do about it."""
