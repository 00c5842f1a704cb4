# serve run examples/ray_pd.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: llm
    route_prefix: /
    import_path: stepring.ray:build_pd_openai_app
    args:
      prefill_config:
        model_loading_config:
          model_id: smollm2
          model_source: HuggingFaceTB/SmolLM2-135M-Instruct
        engine_kwargs:
          tensor_parallel_size: 1
          max_model_len: 2048
          num_gpu_blocks_override: 256
          kv_transfer_config:
            kv_connector: NixlConnector # stepring's gRPC; MooncakeConnector for RDMA
            kv_role: kv_both
        deployment_config:
          num_replicas: 1
      decode_config:
        model_loading_config:
          model_id: smollm2
          model_source: HuggingFaceTB/SmolLM2-135M-Instruct
        engine_kwargs:
          data_parallel_size: 1
          max_model_len: 2048
          num_gpu_blocks_override: 512
          kv_transfer_config:
            kv_connector: NixlConnector
            kv_role: kv_both
        deployment_config:
          num_replicas: 1
