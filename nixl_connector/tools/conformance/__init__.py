"""`nixl-connector conformance`: any cache shape to any other, byte for byte, over real NIXL."""
