"""The fleet section: a trace replayed on real engines, with prefix sharing off and on."""
