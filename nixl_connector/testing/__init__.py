"""Stand-ins for an engine and its caches, on which `conformance`, `bench` and the tests run.

A serving engine imports none of this.
"""
