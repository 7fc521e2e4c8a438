"""`nixl-connector doctor`: why a link or a fleet is slow or broken, and what to do about it."""
