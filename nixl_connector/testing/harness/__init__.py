"""A vLLM engine without a model, for driving any KV connector.

The engine core, scheduler, cache allocation, output aggregator and the model runner's
connector driver are vLLM's own. Only the forward pass is a stand-in: it writes values that
follow from the tokens, so whatever a connector delivers can be checked.

`options` describes a harness and imports no vLLM; `engine.Harness` runs one.
"""
