"""`doctor --prefill URL --decode URL`: checks running engines through their HTTP API alone."""
