# An ordinary Collector that keeps a tenth of its traces, with the ledger added.
# The four parts marked "spanledger" are the whole change.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTELCOL_GRPC_ADDRESS:-127.0.0.1:4317}
      http:
        endpoint: ${env:OTELCOL_HTTP_ADDRESS:-127.0.0.1:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024
  probabilistic_sampler:
    sampling_percentage: ${env:TRACE_SAMPLING_PERCENTAGE:-10}
  batch:

exporters:
  otlp_http:
    endpoint: ${env:TRACE_BACKEND_ENDPOINT:-http://127.0.0.1:14318}

  # spanledger 1: an exporter that queues on disk and never gives up.
  otlp_http/ledger:
    endpoint: ${env:SPANLEDGER_ENDPOINT:-http://127.0.0.1:8318}
    headers:
      Authorization: Bearer ${env:SPANLEDGER_INGEST_TOKEN:-}
    retry_on_failure:
      max_elapsed_time: 0s
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 4294967296

extensions:
  # spanledger 2: the queue's folder.
  file_storage:
    directory: ${env:OTELCOL_STORAGE_DIR:-otelcol-storage}
    create_directory: true
    fsync: true

service:
  # spanledger 3: turn the extension on.
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, probabilistic_sampler, batch]
      exporters: [otlp_http]

    # spanledger 4: pipelines of their own, since the one above samples and batches in memory.
    traces/ledger:
      receivers: [otlp]
      exporters: [otlp_http/ledger]
    # Only coding agents need this one. otel-config.yaml has a filter that spares it the other logs.
    logs/ledger:
      receivers: [otlp]
      exporters: [otlp_http/ledger]
  telemetry:
    metrics:
      level: none
