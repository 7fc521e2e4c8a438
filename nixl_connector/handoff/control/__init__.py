"""Runs on the control thread: the protocol between engines, for the source and for the target."""
