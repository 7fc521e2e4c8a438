"""Runs the real protocol code among imaginary engines. One seed decides everything that happens."""
