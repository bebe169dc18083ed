# For `promtool test rules`.
rule_files:
  - ../../deploy/alerts.yaml

tests:
  - name: two servers on one database do not double the spend
    interval: 1m
    input_series:
      - {series: 'spanledger_last_hour_cost_usd{job="spanledger",instance="a",model="m"}', values: 20x10 35x10 5x10}
      - {series: 'spanledger_last_hour_cost_usd{job="spanledger",instance="a",model="n"}', values: 20x32}
      - {series: 'spanledger_last_hour_cost_usd{job="spanledger",instance="b",model="m"}', values: 20x10 35x10 5x10}
      - {series: 'spanledger_last_hour_cost_usd{job="spanledger",instance="b",model="n"}', values: 20x32}
    alert_rule_test:
      - {eval_time: 10m, alertname: SpanledgerSpendRateHigh}
      - eval_time: 14m
        alertname: SpanledgerSpendRateHigh
        exp_alerts:
          - exp_labels: {job: spanledger, severity: warning}
            exp_annotations:
              summary: Model calls cost $55.00 in the last hour.
              description: Run `spanledger usage --since 1h --by service --by model` to see where.
      - {eval_time: 23m, alertname: SpanledgerSpendRateHigh}

  - name: work in progress, a passing gap and a passing backlog raise nothing
    interval: 1m
    input_series:
      - {series: 'spanledger_gaps{job="spanledger",instance="a",gap="open_tasks"}', values: 7+1x90}
      - {series: 'spanledger_last_hour_gaps{job="spanledger",instance="a",gap="open_tasks"}', values: 3+1x90}
      - {series: 'spanledger_last_hour_gaps{job="spanledger",instance="a",gap="open_runs"}', values: 1x90}
      - {series: 'spanledger_last_hour_gaps{job="spanledger",instance="a",gap="unread_usage"}', values: 0x76 2x3 0x9}
      - {series: 'spanledger_backlog{job="spanledger",instance="a"}', values: 0x72 40000x7 0x9}
      - {series: 'spanledger_dropped_total{job="spanledger",instance="a"}', values: 4x75 0x14}
      - {series: 'spanledger_skipped_no_identity_total{job="spanledger",instance="a"}', values: 0x90}
      - {series: 'spanledger_database_up{job="spanledger",instance="a"}', values: 1x90}
      - {series: 'spanledger_spend_age_seconds{job="spanledger",instance="a"}', values: 30x90}
      - {series: 'spanledger_analytics_up{job="spanledger",instance="a"}', values: 1x90}
      - {series: 'spanledger_analytics_lag_seconds{job="spanledger",instance="a"}', values: 2x90}
      - {series: 'spanledger_budget_balances_nearly_spent{job="spanledger",instance="a",dimension="user",per="day"}', values: 0x90}
      - {series: 'up{job="another",instance="a"}', values: 0x90}
    promql_expr_test:
      - {eval_time: 90m, expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])'}

  - name: each lasting fault raises its alert
    interval: 1m
    input_series:
      - {series: 'spanledger_gaps{job="spanledger",instance="a",gap="open_tasks"}', values: 2x90}
      - {series: 'spanledger_last_hour_gaps{job="spanledger",instance="a",gap="open_tasks"}', values: 2x69 0x20}
      - {series: 'spanledger_last_hour_gaps{job="spanledger",instance="a",gap="unpriced_calls"}', values: _x70 1x20}
      - {series: 'spanledger_backlog{job="spanledger",instance="a"}', values: 0x69 40000x20}
      - {series: 'spanledger_dropped_total{job="spanledger",instance="a"}', values: 0x80 3x9}
      - {series: 'spanledger_skipped_no_identity_total{job="spanledger",instance="a"}', values: 0x90}
      - {series: 'spanledger_database_up{job="spanledger",instance="b"}', values: 0x90}
      - {series: 'spanledger_analytics_up{job="spanledger",instance="a"}', values: 1x90}
      - {series: 'spanledger_analytics_lag_seconds{job="spanledger",instance="a"}', values: 0+60x90}
      - {series: 'spanledger_analytics_up{job="spanledger",instance="b"}', values: 0x90}
      - {series: 'spanledger_analytics_lag_seconds{job="spanledger",instance="b"}', values: 0x90}
      - {series: 'spanledger_budget_balances_nearly_spent{job="spanledger",instance="a",dimension="user",per="day"}', values: 0x80 2x9}
      - {series: 'spanledger_budget_balances_nearly_spent{job="spanledger",instance="b",dimension="user",per="day"}', values: 0x80 2x9}
      - {series: 'up{job="spanledger",instance="c"}', values: 0x90}
    promql_expr_test:
      - eval_time: 85m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="SpanledgerBudgetNearlySpent"}', value: 1}
          - {labels: '{alertname="SpanledgerGapsAppearing"}', value: 1}
          - {labels: '{alertname="SpanledgerTasksNotEnding"}', value: 1}
          - {labels: '{alertname="SpanledgerBacklogHigh"}', value: 1}
          - {labels: '{alertname="SpanledgerSpansLost"}', value: 1}
          - {labels: '{alertname="SpanledgerSpendUnknown"}', value: 1}
          - {labels: '{alertname="SpanledgerDown"}', value: 1}
          - {labels: '{alertname="SpanledgerAnalyticsBehind"}', value: 2}
