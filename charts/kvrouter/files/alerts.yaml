# The chart fills in the capitalised words: the release's labels, and a threshold from its values.
groups:
  - name: kvrouter
    rules:
      - alert: KvrouterDown
        expr: absent(up{SCOPE} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No router replica answers Prometheus.
          description: Check the Pods' events and logs, and that Prometheus may reach them.

      - alert: KvrouterNoReadyWorker
        expr: >-
          max by (namespace, job) (up{SCOPE} == 1)
          unless on (namespace, job) (kvrouter_worker_state{SCOPE, state="ready"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No worker takes traffic.
          description: Check the engines' Pods and the discovery settings.

      - alert: KvrouterModelUnserved
        expr: max by (namespace, job, model) (kvrouter_ready_workers{SCOPE}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The model {{ $labels.model }} has no ready worker.
          description: The router's dashboard and `kvrouter status` give each worker's state.

      # Probes, pushed events and administration are left out, as they would thin the share.
      - alert: KvrouterErrors
        expr: >-
          sum by (namespace, job) (rate(kvrouter_requests_total{SCOPE,
          route!~"other|data|workers|events|prefixes", status=~"5.."}[5m]))
          / sum by (namespace, job) (rate(kvrouter_requests_total{SCOPE,
          route!~"other|data|workers|events|prefixes"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          description: The router's log names the failing workers.

      - alert: KvrouterModelErrors
        expr: >-
          sum by (namespace, job, model)
          (rate(kvrouter_request_outcomes_total{SCOPE, model!="", status=~"429|5.."}[5m]))
          / sum by (namespace, job, model) (rate(kvrouter_request_outcomes_total{SCOPE}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} get 5xx or 429."
          description: kvrouter_request_errors_total and the router's dashboard give the causes.

      - alert: KvrouterBadRequests
        expr: >-
          sum by (namespace, job, tenant)
          (rate(kvrouter_request_outcomes_total{SCOPE, status=~"4..", status!~"429|499"}[5m]))
          / sum by (namespace, job, tenant)
          (rate(kvrouter_request_outcomes_total{SCOPE, tenant!=""}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the tenant {{ $labels.tenant }}'s requests are refused."
          description: A wrong model name is the usual cause. The router's dashboard shows the errors.

      - alert: KvrouterSaturated
        expr: avg by (namespace, job, model) (avg_over_time(kvrouter_saturation{SCOPE}[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The model {{ $labels.model }} is asked for {{ $value | humanizePercentage }} of its capacity.
          description: Add workers.

      - alert: KvrouterColdRequestsWait
        expr: max by (namespace, job, model) (avg_over_time(kvrouter_cold_wait_seconds{SCOPE}[5m])) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: New sessions of {{ $labels.model }} wait {{ $value | humanizeDuration }} to start.
          description: The caches have no room for more sessions. Add workers, or KV cache.

      - alert: KvrouterMemoryBudget
        expr: >-
          max by (namespace, job)
          (kvrouter_memory_used_bytes{SCOPE} / kvrouter_memory_budget_bytes{SCOPE}) > 0.8
          or sum by (namespace, job) (rate(kvrouter_memory_refusals_total{SCOPE}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests fill the router's memory budget.
          description: Raise the router's memory limit, or add replicas.

      - alert: KvrouterRefusingRequests
        expr: sum by (namespace, job) (rate(kvrouter_refused_requests_total{SCOPE}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused with 429.
          description: The workers are backed up. Add workers.

      - alert: KvrouterClientsGiveUp
        expr: sum by (namespace, job) (rate(kvrouter_abandoned_holds_total{SCOPE}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Clients leave while their requests wait in the router.
          description: Add workers, or raise the timeouts of the clients and of any proxy in front.

      - alert: KvrouterSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(kvrouter_time_to_first_token_seconds_bucket{SCOPE}[5m]))) > FIRST_TOKEN_SECONDS
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits {{ $value | humanizeDuration }} for its first token.
          description: Compare the workers' backlogs and hit rates, and add workers if all are busy.

      - alert: KvrouterProblem
        expr: max by (namespace, job, code) (kvrouter_router_problem{SCOPE}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The router reports {{ $labels.code }}.
          description: The router's dashboard and `kvrouter status` give the cause and the fix.

      - alert: KvrouterWorkerProblem
        expr: max by (namespace, job, worker, code) (kvrouter_worker_problem{SCOPE}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} reports {{ $labels.code }}.
          description: The router's dashboard and `kvrouter status` give the cause and the fix.

      - alert: KvrouterPredictionsMiss
        expr: >-
          sum by (namespace, job) (rate(kvrouter_actual_cached_tokens_total{SCOPE}[10m]))
          / sum by (namespace, job) (rate(kvrouter_checked_predicted_tokens_total{SCOPE}[10m])) < 0.7
          and sum by (namespace, job) (increase(kvrouter_checked_replies_total{SCOPE}[10m])) > 50
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Engines report only {{ $value | humanizePercentage }} of the predicted hits.
          description: Run `kvrouter doctor` against a worker.

      - alert: KvrouterEventsLag
        expr: max by (namespace, job, worker) (kvrouter_event_lag_seconds{SCOPE}) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Events from {{ $labels.worker }} arrive {{ $value | humanizeDuration }} late.
          description: Check the router's CPU, and that the two nodes' clocks agree.

      - alert: KvrouterIndexFull
        expr: sum by (namespace, job) (increase(kvrouter_shed_blocks_total{SCOPE}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The index is full, and forgets blocks that workers still hold.
          description: Raise the router's memory limit.
