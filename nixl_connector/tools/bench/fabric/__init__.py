"""The `fabric` section: real connectors over a modelled link, GPU and GIL. Its figures are a model's."""
