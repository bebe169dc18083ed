# Prometheus alert rules. See docs/operate/monitoring.md, and set your own limit in the first rule.
# Servers that share a database report the same spend, so each rule adds up within a server, and then takes the
# largest. Give each ledger a job of its own.
groups:
  - name: spanledger-spend
    rules:
      - alert: SpanledgerSpendRateHigh
        expr: max by (job) (sum by (job, instance) (spanledger_last_hour_cost_usd)) > 50
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Model calls cost ${{ printf "%.2f" $value }} in the last hour.'
          description: Run `spanledger usage --since 1h --by service --by model` to see where.

      - alert: SpanledgerBudgetNearlySpent
        expr: max by (job, dimension, per) (spanledger_budget_balances_nearly_spent) > 0
        labels:
          severity: warning
        annotations:
          summary: 'Balances have used 80% of their budget for the {{ $labels.per }} ({{ $labels.dimension }}: {{ $value }}).'
          description: Run `spanledger budgets show` to see whose. Their requests are stopped at 100%.

      # Work in progress is no fault, so open tasks and runs are left to the next rule.
      - alert: SpanledgerGapsAppearing
        expr: max by (job, gap) (sum by (job, instance, gap) (spanledger_last_hour_gaps{gap!~"open_tasks|open_runs"})) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Spend may be missing from the last hour ({{ $labels.gap }}: {{ $value }}).'
          description: Run `spanledger usage --since 1h --by service --by model` for advice.

      - record: job:spanledger_silent_tasks:max
        expr: max by (job) (spanledger_gaps{gap="open_tasks"} - spanledger_last_hour_gaps{gap="open_tasks"})

      - alert: SpanledgerTasksNotEnding
        expr: job:spanledger_silent_tasks:max - job:spanledger_silent_tasks:max offset 1h > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value }} more tasks have made no call for an hour, and have not ended.'
          description: Their process may have been killed. Run `spanledger find --where status=open` to list them.

  - name: spanledger-health
    rules:
      # At 50,000 spans, the servers tell senders to wait.
      - alert: SpanledgerBacklogHigh
        expr: max by (job) (spanledger_backlog) > 25000
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value }} spans are stored and not yet settled.'
          description: Spans arrive faster than they are settled. Look at the servers' logs and at the database's load.

      - alert: SpanledgerSpansLost
        expr: >-
          sum by (job) (increase(spanledger_dropped_total[15m]) + increase(spanledger_skipped_no_identity_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Spans could not be read or filed, and were given up.
          description: The server's log and its answer to the sender name the cause.

      - alert: SpanledgerSpendUnknown
        expr: >-
          spanledger_database_up unless on (job, instance) (spanledger_spend_age_seconds < 600)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot read the spend from its database.'
          description: The alerts on spend cannot fire until it can. Look at /health and at the server's log.

      - alert: SpanledgerDown
        expr: up{job=~"spanledger.*"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          description: The server is down, or the scrape lacks its token.

      # Only with --analytics. A lag of NaN, which means that the copy is not filled yet, counts too.
      - alert: SpanledgerAnalyticsBehind
        expr: spanledger_analytics_up == 0 or (spanledger_analytics_up unless spanledger_analytics_lag_seconds < 300)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} answers from its database, since the copy in ClickHouse is down or behind.'
          description: Nothing is lost, but questions are slower. The server's log names the cause.
