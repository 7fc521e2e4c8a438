# Prefill and decode on Ray Serve LLM: `serve run launch/ray-serve.yaml`. See docs/ray-serve.md.
#
# Every node needs nixl-connector, and the same NIXL_CONNECTOR_SECRET in the environment of `ray start`.
applications:
  - name: llm
    import_path: ray.serve.llm:build_pd_openai_app
    route_prefix: /
    args:
      prefill_config:
        model_loading_config: &model
          model_id: my-model # The name that clients ask for.
          model_source: Qwen/Qwen3-0.6B
        deployment_config:
          num_replicas: 1
        engine_kwargs:
          kv_transfer_config:
            kv_connector: NixlConnector
            kv_connector_module_path: nixl_connector
            kv_role: kv_producer
      decode_config:
        model_loading_config: *model
        deployment_config:
          num_replicas: 1
        engine_kwargs:
          kv_transfer_config:
            kv_connector: NixlConnector
            kv_connector_module_path: nixl_connector
            kv_role: kv_consumer
            kv_load_failure_policy: recompute # Or a prefill replica that dies or is scaled away fails requests.
