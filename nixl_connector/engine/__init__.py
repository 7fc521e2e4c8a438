"""The class that vLLM loads, with its scheduler side and its worker side."""
