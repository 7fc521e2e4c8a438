"""The protocol between worker agents, which moves a grant's bytes with no word from a control thread."""
