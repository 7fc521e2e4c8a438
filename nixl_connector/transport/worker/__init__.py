"""Runs in each worker, on the worker agent's thread: NIXL, staging slots and device copies."""
