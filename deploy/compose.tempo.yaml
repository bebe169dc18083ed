# Tempo and Grafana in Jaeger's place. Paths are relative to compose.yaml:
#   docker compose -f compose.yaml -f deploy/compose.tempo.yaml up -d

services:
  # A profile that nobody asks for keeps Jaeger from starting.
  jaeger:
    profiles: [jaeger]

  spanledger:
    environment:
      SPANLEDGER_TRACE_VIEWER: http://127.0.0.1:3000
      SPANLEDGER_TEMPO_DATASOURCE: tempo

  collector:
    environment:
      TRACE_BACKEND_ENDPOINT: http://tempo:4318

  tempo:
    image: grafana/tempo:2.9.0
    restart: unless-stopped
    command: [-config.file=/etc/tempo.yaml]
    volumes:
      - ./deploy/tempo.yaml:/etc/tempo.yaml:ro
      - tempo:/var/tempo

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env, see docs/operate/deploying.md}
      # No reports, update checks or downloads.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./deploy/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/tempo.yaml:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000

volumes:
  grafana:
  tempo:
