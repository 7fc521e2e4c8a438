"""A stand-in for a trainer's worker extension. It takes the weights from a folder, and not over NCCL."""


class Trainer:
    def update_weights_from_path(self, source):
        """Dynamo's default name. vLLM's engine core sees only this call."""
        self.reload_weights(weights_path=source)
