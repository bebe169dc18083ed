# One stream of spans, two destinations: every span to the ledger, a sample to Jaeger or Tempo.
# The ledger also gets the logs that may report usage, as those of coding agents do.
# The official contrib Collector runs this file. docs/operate/deploying.md lists the variables.

receivers:
  otlp:
    protocols:
      # Spans with prompts make large requests. These caps lie just under the ledger's 64 MiB,
      # so that no request is acknowledged here and refused there for its size.
      grpc:
        endpoint: ${env:OTELCOL_GRPC_ADDRESS:-127.0.0.1:4317}
        max_recv_msg_size_mib: 60
      http:
        endpoint: ${env:OTELCOL_HTTP_ADDRESS:-127.0.0.1:4318}
        max_request_body_size: 62914560

processors:
  probabilistic_sampler:
    sampling_percentage: ${env:TRACE_SAMPLING_PERCENTAGE:-100}

  # Keeps from the ledger's queue the logs that it would discard. It holds nothing in memory.
  filter/ledger:
    error_mode: ignore # a record that cannot be judged is kept
    log_conditions:
      # Logs that are no coding agent's, and have no word that could name usage.
      - >-
        not IsMatch(scope.name, "^(com.anthropic.claude_code|codex_otel|gemini-cli|qwen-code)")
        and not IsMatch(Concat([log.event_name, String(log.attributes), String(log.body)], " "),
        "(?i)tok|tkns|usage|bill|eval|cost|usd|search|gen_ai")
      # Codex logs each piece of each stream.
      - log.attributes["event.name"] == "codex.sse_event" and IsMatch(log.attributes["event.kind"], "[.]delta$")

  # A sender gets the combined error of both pipelines. This processor answers at once and only
  # logs what fails after it, so a full queue of another backend never reaches the sender.
  batch/detach:
    timeout: 0s
    # Trace backends take smaller requests than the ledger does.
    send_batch_size: 128
    send_batch_max_size: 128

exporters:
  otlp_http/ledger:
    endpoint: ${env:SPANLEDGER_ENDPOINT:-http://127.0.0.1:8318}
    headers:
      Authorization: Bearer ${env:SPANLEDGER_INGEST_TOKEN:-}
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:OTELCOL_LEDGER_QUEUE_BYTES:-4294967296}
      num_consumers: 4

  otlp_http/traces:
    endpoint: ${env:TRACE_BACKEND_ENDPOINT:-http://127.0.0.1:14318}
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
    sending_queue:
      sizer: bytes
      queue_size: ${env:OTELCOL_TRACE_QUEUE_BYTES:-67108864}
      block_on_overflow: false # waiting here would stall the receiver, and so the ledger

  # Metrics are accepted, so that an application with all three signals on gets no errors.
  # They and all logs go onward if METRICS_EXPORTER or LOGS_EXPORTER names the exporter below.
  nop:
  otlp_http/onward:
    endpoint: ${env:ONWARD_ENDPOINT:-http://127.0.0.1:24318}
    sending_queue:
      sizer: bytes
      queue_size: 67108864

extensions:
  file_storage:
    directory: &storage_dir ${env:OTELCOL_STORAGE_DIR:-otelcol-storage}
    create_directory: true
    fsync: true
    # Give the disk space back after an outage.
    compaction:
      directory: *storage_dir
      on_rebound: true
      cleanup_on_start: true

service:
  extensions: [file_storage]
  pipelines:
    # No processors: a sampler would lose spend, and a batch would hold acknowledged spans in memory.
    traces/ledger:
      receivers: [otlp]
      exporters: [otlp_http/ledger]
    traces/backend:
      receivers: [otlp]
      processors: [probabilistic_sampler, batch/detach]
      exporters: [otlp_http/traces]
    logs/ledger:
      receivers: [otlp]
      processors: [filter/ledger]
      exporters: [otlp_http/ledger]
    logs/onward:
      receivers: [otlp]
      processors: [batch/detach]
      exporters: ["${env:LOGS_EXPORTER:-nop}"]
    metrics:
      receivers: [otlp]
      exporters: ["${env:METRICS_EXPORTER:-nop}"]
  telemetry:
    metrics:
      # `none` opens no port, so that several Collectors can share a machine.
      level: ${env:OTELCOL_METRICS_LEVEL:-none}
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:OTELCOL_METRICS_HOST:-127.0.0.1}
                port: ${env:OTELCOL_METRICS_PORT:-8888}
