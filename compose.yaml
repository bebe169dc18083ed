# The whole pipeline: Collector, spanledger on PostgreSQL, ClickHouse and Jaeger. See docs/operate/deploying.md.
name: spanledger

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: spanledger
      POSTGRES_DB: spanledger
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, see docs/operate/deploying.md}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the temporary server of the first start answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=spanledger]
      interval: 5s
      start_period: 30s

  # spanledger does not wait for it: PostgreSQL answers until the copy is there.
  clickhouse:
    image: clickhouse/clickhouse-server:26.8
    restart: unless-stopped
    environment:
      CLICKHOUSE_DB: spanledger
      CLICKHOUSE_USER: spanledger
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:-${POSTGRES_PASSWORD}}
    ulimits:
      nofile: 262144
    volumes:
      - ./deploy/clickhouse.yaml:/etc/clickhouse-server/config.d/spanledger.yaml:ro
      - clickhouse:/var/lib/clickhouse

  spanledger:
    build: .
    restart: unless-stopped
    environment:
      SPANLEDGER_DATABASE: postgresql://spanledger@postgres/spanledger
      # Outside the URL, the password needs no escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env, see docs/operate/deploying.md}
      SPANLEDGER_ANALYTICS: clickhouse://spanledger@clickhouse:8123/spanledger
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:-${POSTGRES_PASSWORD}}
      SPANLEDGER_TOKEN: ${SPANLEDGER_TOKEN:?set it in .env, see docs/operate/deploying.md}
      SPANLEDGER_INGEST_TOKEN: ${SPANLEDGER_INGEST_TOKEN:?set it in .env, see docs/operate/deploying.md}
      SPANLEDGER_FIGURES_TOKEN: ${SPANLEDGER_FIGURES_TOKEN:-}
      # The browser follows this link, so it is the published address.
      SPANLEDGER_TRACE_VIEWER: http://127.0.0.1:16686
    ports:
      - 127.0.0.1:8318:8318
    stop_grace_period: 30s
    depends_on:
      postgres:
        condition: service_healthy

  # It does not wait for the ledger: its queue is there for the times when the ledger is down.
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    restart: unless-stopped
    command: [--config=/etc/otel-config.yaml]
    environment:
      OTELCOL_GRPC_ADDRESS: 0.0.0.0:4317
      OTELCOL_HTTP_ADDRESS: 0.0.0.0:4318
      OTELCOL_STORAGE_DIR: /var/lib/otelcol
      OTELCOL_METRICS_LEVEL: normal
      OTELCOL_METRICS_HOST: 0.0.0.0
      SPANLEDGER_ENDPOINT: http://spanledger:8318
      SPANLEDGER_INGEST_TOKEN: ${SPANLEDGER_INGEST_TOKEN:?set it in .env, see docs/operate/deploying.md}
      TRACE_BACKEND_ENDPOINT: http://jaeger:4318
      TRACE_SAMPLING_PERCENTAGE: ${TRACE_SAMPLING_PERCENTAGE:-100}
    volumes:
      - ./otel-config.yaml:/etc/otel-config.yaml:ro
      - queue:/var/lib/otelcol
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
      - 127.0.0.1:8888:8888
    depends_on:
      queue-owner:
        condition: service_completed_successfully

  # A new volume belongs to root, and the Collector's image runs as user 10001.
  queue-owner:
    image: busybox:1.37
    command: [chown, "10001:10001", /queue]
    network_mode: none
    volumes:
      - queue:/queue

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    restart: unless-stopped
    command: [--config=/etc/jaeger.yaml]
    environment:
      JAEGER_OTLP_HTTP_ADDRESS: 0.0.0.0:4318
      JAEGER_QUERY_ADDRESS: 0.0.0.0:16686
    volumes:
      - ./deploy/jaeger.yaml:/etc/jaeger.yaml:ro
    ports:
      - 127.0.0.1:16686:16686

volumes:
  postgres:
  clickhouse:
  queue:
