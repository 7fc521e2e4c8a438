"""The section that runs real `vllm serve` engines, in a network namespace of its own."""
