"""What a trainer does to a harness, through the engine core's own methods."""

from functools import partial


def reset(engine, running=True, external=False):
    return engine.core.reset_prefix_cache(running, external)


def change_weights(engine, weights):
    """As a trainer's own worker extension does: unseen by the engine core."""
    for worker in engine.workers:
        worker.forward.weights = weights


def update_and_label(engine, weights):
    change_weights(engine, weights)
    engine.core.set_weight_version(f"step-{weights}")


def call(engine, method, then=lambda: None, **arguments):
    """A worker method that the harness lacks."""
    for worker in engine.workers:
        setattr(worker, method, lambda **_: then())
    engine.core.collective_rpc(method, None, (), arguments)  # As the engine's client sends it.


def update_by_transfer(engine, weights):
    call(engine, "start_weight_update")
    call(engine, "update_weights", partial(change_weights, engine, weights))
    call(engine, "finish_weight_update")


def update_by_reload(engine, weights):
    call(engine, "reload_weights", partial(change_weights, engine, weights))


def allow_sleep(engine):
    """Gives the workers a GPU worker's sleep, which loses the cache and calls what hooks vLLM has."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    has_hooks = hasattr(KVConnectorBase_V1, "restore_kv_caches")

    def sleep(worker, *_, **__):
        if has_hooks:
            worker.connector.unregister_kv_caches()
        for cache in worker.caches.values():
            cache.fill_(7)

    def wake_up(worker, tags):
        if has_hooks and (tags is None or "kv_cache" in tags):
            worker.connector.restore_kv_caches()

    for worker in engine.workers:
        worker.sleep = worker.discard = partial(sleep, worker)
        worker.wake_up, worker.synchronize_device = partial(wake_up, worker), lambda: None
