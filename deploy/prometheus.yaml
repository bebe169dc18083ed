# Scrapes one server on this machine. See docs/operate/monitoring.md.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: spanledger
    static_configs:
      - targets: ["127.0.0.1:8318"]
    # If the server has tokens, put SPANLEDGER_FIGURES_TOKEN in a file:
    # authorization:
    #   credentials_file: /etc/prometheus/spanledger-token
