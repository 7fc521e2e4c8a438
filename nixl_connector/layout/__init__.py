"""Where KV lies in memory, and which bytes of one cache belong where in another."""
