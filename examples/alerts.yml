# Prometheus alert rules for stepring. They expect the daemons in a job named "stepring", and the
# gateways in one named "stepring-gateway".
groups:
  - name: stepring
    rules:
      - alert: StepringDown
        expr: up{job="stepring"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: The daemon has exited or cannot be reached. Read the end of its log.

      - alert: StepringNotServing
        expr: sum without (state) (stepring_state{state=~"recovering|paused|failed"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been recovering or paused for 5 minutes"
          description: "`stepring status` says what it is waiting for."

      - alert: StepringSlowStart
        expr: stepring_state{state="starting"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been starting for 30 minutes"
          description: "`stepring status` names the stage, and the node or rank that is late."

      - alert: StepringStalled
        expr: stepring_requests_in_flight > 0 and increase(stepring_steps_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "DP group {{ $labels.dp_group }} of {{ $labels.instance }} has work but ends no step"
          description: A rank is stuck, or a trace is being written. The step timeout ends a stuck step.

      - alert: StepringFrequentFaults
        expr: increase(stepring_faults_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "DP group {{ $labels.dp_group }} of {{ $labels.instance }} had 3 or more faults in 30 minutes"
          description: Each one stalls its requests. `stepring status` lists the causes.

      - alert: StepringWorkerKeepsDying
        expr: increase(stepring_worker_restarts_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.instance }} was replaced 3 or more times in an hour"
          description: If only this rank dies, suspect its device.

      - alert: StepringNonFiniteNumbers
        expr: increase(stepring_non_finite_sequences_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests fail on NaN or infinity in DP group {{ $labels.dp_group }} of {{ $labels.instance }}"
          description: "`stepring health --deep` names the model or the adapter, unless only some prompts overflow."

      - alert: StepringSlowRecovery
        expr: >
          increase(stepring_recovery_duration_seconds_sum[30m])
          / increase(stepring_recovery_duration_seconds_count[30m]) > 120
        labels: {severity: warning}
        annotations:
          summary: "DP group {{ $labels.dp_group }} of {{ $labels.instance }} takes {{ $value | humanizeDuration }} to recover"
          description: "`stepring status` says if the weights could not be kept. Then keep their files on a local disk."

      - alert: StepringDeviceStarved
        expr: >
          histogram_quantile(0.5, rate(stepring_step_wait_seconds_bucket[10m])) > 0.005
          and rate(stepring_step_wait_seconds_count[10m]) > 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.instance }} waits {{ $value | humanizeDuration }} before most steps"
          description: The scheduler should keep two steps in flight, or three if they are short.

      - alert: StepringKvPullsFail
        expr: >
          sum without (outcome) (rate(stepring_kv_pulls_total{outcome="failed"}[10m]))
          / sum without (outcome) (rate(stepring_kv_pulls_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of KV pulls fail on {{ $labels.instance }}"
          description: Those prompts are computed twice. `stepring status` shows the links.

      - alert: StepringGatewayDown
        expr: up{job="stepring-gateway"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} does not answer"
          description: It has exited or cannot be reached, or Prometheus lacks its API key.

      - alert: StepringGatewayHasNoDaemon
        expr: stepring_gateway_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} has had no daemon for 2 minutes"
          description: Its requests wait, and then get 503. Its log says why each daemon is down.

      - alert: StepringGatewayErrors
        expr: >
          sum by (instance) (rate(stepring_gateway_requests_total{status=~"5.."}[5m]))
          / sum by (instance) (rate(stepring_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail at {{ $labels.instance }}"
          description: Its log has a warning for each. Look for the request_id in the daemons' logs.

      - alert: StepringGatewayRefuses
        expr: sum by (instance) (rate(stepring_gateway_requests_total{status="429"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} has answered 429 for 5 minutes"
          description: It is at --max-requests. Add daemons if requests wait, or else raise that.

      - alert: StepringRequestsQueue
        expr: sum by (model_name) (vllm:num_requests_waiting{job="stepring-gateway"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model_name }} have had to queue for 10 minutes"
          description: Its daemons are out of KV or at --max-step-sequences. Add daemons.

      - alert: StepringPreemptions
        expr: >
          sum by (model_name) (rate(vllm:num_preemptions_total{job="stepring-gateway"}[10m]))
          / sum by (model_name) (rate(vllm:request_success_total{job="stepring-gateway"}[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} has {{ $value | humanize }} preemptions for each request"
          description: The KV cache is full, so answers stall. Give it more memory, or add daemons.

      - alert: StepringSlowFirstToken
        expr: >
          histogram_quantile(0.95, sum by (model_name, le)
          (rate(vllm:time_to_first_token_seconds_bucket{job="stepring-gateway"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1 in 20 requests for {{ $labels.model_name }} waits {{ $value | humanizeDuration }} for its first token"
          description: Add daemons if requests queue. If none do, the prompts are long or miss the prefix cache.
