# Jaeger v2 with traces in memory. Without a config it would take the Collector's ports.

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:JAEGER_OTLP_HTTP_ADDRESS:-127.0.0.1:14318}

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: ${env:JAEGER_MAX_TRACES:-20000}
  jaeger_query:
    storage:
      traces: memory
    # Jaeger would send traces of its own queries to port 4317, which is the Collector's.
    enable_tracing: false
    http:
      endpoint: ${env:JAEGER_QUERY_ADDRESS:-127.0.0.1:16686}
    # Unused, but it cannot be turned off: port 0 takes any free one.
    grpc:
      endpoint: 127.0.0.1:0

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
