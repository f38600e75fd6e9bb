# docker compose up        exports the model, once, and serves it on a GPU
# docker compose up cpu    the same on a CPU
#
# Options are variables, from the shell or from a file named .env beside this one. See docs/deployment.md.

name: t5serve

# The exporter and the server get the same options, which is how the server finds the exporter's bundle.
x-options: &options
  T5SERVE_MODEL:
  T5SERVE_PRECISION:
  T5SERVE_DECODER:
  T5SERVE_REVISION:
  T5SERVE_SUBFOLDER:
  T5SERVE_TOKENIZER:
  T5SERVE_FILENAME:
  T5SERVE_ADAPTER:
  T5SERVE_ADAPTER_STRENGTH:

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *confined
  depends_on:
    export:
      condition: service_completed_successfully
  environment:
    <<: *options
    T5SERVE_API_KEY:
    T5SERVE_ALLOWED_HOSTS:
    T5SERVE_LOG_FORMAT:
    T5SERVE_THREADS:
    T5SERVE_KERNELS:
    T5SERVE_MAX_BATCH_TOKENS:
    T5SERVE_RERANK_TEMPLATE:
    T5SERVE_RERANK_LABELS:
    T5SERVE_MAX_LENGTH:
    T5SERVE_TRUNCATE:
    T5SERVE_MAX_INPUTS:
    T5SERVE_MAX_TEXT_BYTES:
    T5SERVE_MAX_BODY_BYTES:
    T5SERVE_MAX_RESPONSE_BYTES:
    T5SERVE_MAX_QUEUE_TOKENS:
    T5SERVE_MAX_INFLIGHT_BYTES:
  ports: ["${T5SERVE_HOST:-127.0.0.1}:${T5SERVE_PORT:-8000}:8000"]
  volumes: ["cache:/cache:ro"]
  tmpfs: [/tmp]
  restart: unless-stopped
  stop_grace_period: 60s # for the accepted requests to finish

services:
  export:
    <<: *confined
    build:
      context: .
      target: export
      args: [BASE, PIP_EXTRA_INDEX_URL, PIP_FIND_LINKS]
    # It refuses a misspelt T5SERVE_ variable in this file, and then no server starts.
    env_file: [{path: .env, required: false}]
    environment:
      <<: *options
      HF_TOKEN:
      T5SERVE_API_KEY: ""
      T5SERVE_CACHE_DIR: /cache/bundles
    volumes: ["cache:/cache"]
    tmpfs: [/tmp]

  cuda:
    <<: *server
    build:
      context: .
      target: cuda
      args: [BASE]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu]

  cpu:
    <<: *server
    build:
      context: .
      target: cpu
      args: [BASE]
    profiles: [cpu] # started only when asked for by name

volumes:
  cache:
