# After a change: promtool test rules alerts_test.yml
groups:
  - name: gpumond
    rules:
      - alert: GpuLost
        expr: gpumond_gpu_up{mig_instance=""} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} does not answer.

      # A GPU that is gone after a reboot has no series to be 0. After a day, the lower
      # count passes for normal.
      - alert: GpuMissing
        expr: gpumond_gpus < max_over_time(gpumond_gpus[1d]) or gpumond_gpus == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has only {{ $value }} GPUs. Check its driver."

      # {code!~"13|31|43|45|68|109"} leaves out the errors of users' programs.
      - alert: GpuXid
        expr: time() - gpumond_gpu_last_xid_timestamp_seconds < 600
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} reported Xid {{ $labels.code }}.

      - alert: GpuUncorrectableMemoryErrors
        expr: gpumond_gpu_ecc_uncorrected_errors_total > 0
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} has memory errors. Reset it.

      - alert: GpuRowRemapFailed
        expr: gpumond_gpu_remap_failed == 1
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} cannot replace its bad memory.

      - alert: GpuThermalSlowdown
        expr: rate(gpumond_gpu_thermal_throttled_seconds_total[2m]) >= 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} of {{ $labels.instance }} is slowed by heat
            {{ $value | humanizePercentage }} of the time.

      - alert: GpuMemoryNearlyFull
        expr: >-
          gpumond_gpu_memory_used_bytes
          / (gpumond_gpu_memory_used_bytes + gpumond_gpu_memory_free_bytes) >= 0.95
        for: 5m
        labels: {severity: info}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }}{{ with $labels.mig_instance }} MIG {{ . }}{{ end }}
            of {{ $labels.instance }} has
            {{ $value | humanizePercentage }} of its memory in use.

      - alert: GpuMemoryHeldIdle
        expr: gpumond_owner_memory_bytes >= 2^30 and gpumond_owner_idle_seconds >= 1800
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.user }} holds {{ $value | humanize1024 }}B idle
            on GPU {{ $labels.gpu }}{{ with $labels.mig_instance }} MIG {{ . }}{{ end }}
            of {{ $labels.instance }}.

      # The job's own hang_after has passed already. The minute keeps a resumed job from firing.
      - alert: JobHung
        expr: gpumond_job_hung == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} of {{ $labels.user }} hangs on {{ $labels.instance }}.
            gpumond status there says where.

      # Where each machine has a log directory of its own, only Prometheus sees that all wait.
      - alert: JobWaitsEverywhere
        expr: min by (job_name, user) (gpumond_job_waiting) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} of {{ $labels.user }} waits for other ranks on each of its
            machines.

      - alert: GpumondDown
        expr: up{job="gpumond"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: gpumond on {{ $labels.instance }} cannot be scraped.

      - alert: GpumondNotLogging
        expr: gpumond_logging == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: gpumond on {{ $labels.instance }} cannot write its logs.
