"""Loaded into vLLM's workers, so that a test can see their caches."""

import hashlib


class CacheProbe:
    def page_digests(self):
        """For each layer, a digest of each block."""
        layers = self.vllm_config.compilation_config.static_forward_context
        return {
            name: [hashlib.sha256(page.contiguous().numpy()).hexdigest()[:16] for page in layer.kv_cache]
            for name, layer in layers.items()
            if hasattr(layer, "kv_cache")
        }
