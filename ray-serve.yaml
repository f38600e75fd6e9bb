# RAY_USAGE_STATS_ENABLED=0 serve run ray-serve.yaml
#
# On KubeRay, this file is a RayService's serveConfigV2. See docs/deployment.md.

http_options:
  host: 127.0.0.1 # 0.0.0.0 to be reached from other machines, as on KubeRay
  port: 8000

# t5serve logs each request itself. Ray's own line would hold the path, which is the caller's text.
logging_config:
  enable_access_log: false

applications:
  - name: t5serve
    import_path: t5serve.ray_serve:build
    args: # any option of `t5serve serve` but host and port; give the key as T5SERVE_API_KEY on every node
      model: google-t5/t5-small
      precision: fp32
    runtime_env:
      env_vars:
        OPENBLAS_NUM_THREADS: "1" # an idle pool of numpy's would spin on onnxruntime's cores
    deployments:
      - name: encoder
        ray_actor_options:
          num_cpus: 1 # and so one thread for inference
          num_gpus: 0 # 1 for a GPU each, or 0.5 for two replicas on one
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 16
        # A replica batches only what Ray lets in at once, and Ray's default is 5.
        max_ongoing_requests: 64
        max_queued_requests: 256
        backpressure_config:
          status_code: 429
          retry_after_s: 1
        health_check_period_s: 5
        graceful_shutdown_timeout_s: 30
