"""A vLLM worker extension that notes when each layer's attention ends, whatever the connector."""

import time
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group


class LayerClock:
    _layer_ends: list[float]

    def take_layer_ends(self) -> list[float]:
        """Those since the last call, on the host's monotonic clock. The first call starts noting them."""
        if not hasattr(self, "_layer_ends"):
            self._layer_ends, connector = [], get_kv_transfer_group()
            save_kv_layer = connector.save_kv_layer

            def noted(layer_name: str, kv_layer: torch.Tensor, *args: Any, **kwargs: Any) -> None:
                save_kv_layer(layer_name, kv_layer, *args, **kwargs)
                if kv_layer.is_cuda:
                    torch.cuda.current_stream().synchronize()
                self._layer_ends.append(time.monotonic())

            connector.save_kv_layer = noted
        ends, self._layer_ends = self._layer_ends, []
        return ends
