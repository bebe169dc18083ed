apiVersion: 1

datasources:
  - name: Tempo
    type: tempo
    # The ledger's links name this uid: SPANLEDGER_TEMPO_DATASOURCE must match it.
    uid: tempo
    access: proxy
    url: http://tempo:3200
    isDefault: true
