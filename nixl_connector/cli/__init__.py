"""The `nixl-connector` commands."""
