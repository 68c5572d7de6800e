# Series have a value a minute. In each test, instance "b" stays just short of the alert.
rule_files:
  - alerts.yml

tests:
  - name: a lost GPU fires after a minute, and a blip does not
    interval: 1m
    input_series:
      - {series: 'gpumond_gpu_up{instance="a",gpu="3"}', values: 1 0 0 1}
      - {series: 'gpumond_gpu_up{instance="b",gpu="3"}', values: 1 1 0 1}
    alert_rule_test:
      - {alertname: GpuLost, eval_time: 1m, exp_alerts: []}
      - alertname: GpuLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", severity: critical}
            exp_annotations: {summary: GPU 3 of a does not answer.}
      - {alertname: GpuLost, eval_time: 3m, exp_alerts: []}

  - name: a machine that comes back with fewer GPUs, or never has any
    interval: 1m
    input_series:
      - {series: 'gpumond_gpus{instance="a"}', values: 8 stale 7x10}
      - {series: 'gpumond_gpus{instance="b"}', values: 8 stale 0 0 8x8}
      - {series: 'gpumond_gpus{instance="c"}', values: 0x12}
    alert_rule_test:
      - {alertname: GpuMissing, eval_time: 4m, exp_alerts: []}
      - alertname: GpuMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: a has only 7 GPUs. Check its driver.}
          - exp_labels: {instance: c, severity: critical}
            exp_annotations: {summary: c has only 0 GPUs. Check its driver.}

  - name: each Xid fires at once, for ten minutes
    interval: 1m
    input_series:
      - series: gpumond_gpu_last_xid_timestamp_seconds{instance="a",gpu="3",code="48"}
        values: _ 50x15
      - series: gpumond_gpu_last_xid_timestamp_seconds{instance="a",gpu="3",code="45"}
        values: _ 51x15
      - series: gpumond_gpu_last_xid_timestamp_seconds{instance="b",gpu="3",code="48"}
        values: -540x16
    alert_rule_test:
      - alertname: GpuXid
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", code: "48", severity: warning}
            exp_annotations: {summary: GPU 3 of a reported Xid 48.}
          - exp_labels: {instance: a, gpu: "3", code: "45", severity: warning}
            exp_annotations: {summary: GPU 3 of a reported Xid 45.}
      - {alertname: GpuXid, eval_time: 11m, exp_alerts: []}

  - name: memory errors fire until a reset, and a failed remap outlasts it
    interval: 1m
    input_series:
      - {series: 'gpumond_gpu_ecc_uncorrected_errors_total{instance="a",gpu="3"}', values: 0 2 0}
      - {series: 'gpumond_gpu_ecc_uncorrected_errors_total{instance="b",gpu="3"}', values: 0 0 0}
      - {series: 'gpumond_gpu_remap_failed{instance="a",gpu="3"}', values: 0 1 1}
      - {series: 'gpumond_gpu_remap_failed{instance="b",gpu="3"}', values: 0 0 0}
    alert_rule_test:
      - alertname: GpuUncorrectableMemoryErrors
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", severity: critical}
            exp_annotations: {summary: GPU 3 of a has memory errors. Reset it.}
      - {alertname: GpuUncorrectableMemoryErrors, eval_time: 2m, exp_alerts: []}
      - alertname: GpuRowRemapFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", severity: critical}
            exp_annotations: {summary: GPU 3 of a cannot replace its bad memory.}

  - name: heat fires once it has lasted
    interval: 1m
    input_series:
      - series: gpumond_gpu_thermal_throttled_seconds_total{instance="a",gpu="3"}
        values: 0+30x10
      - series: gpumond_gpu_thermal_throttled_seconds_total{instance="b",gpu="3"}
        values: 0+5x10
    alert_rule_test:
      - {alertname: GpuThermalSlowdown, eval_time: 4m, exp_alerts: []}
      - alertname: GpuThermalSlowdown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", severity: warning}
            exp_annotations: {summary: GPU 3 of a is slowed by heat 50% of the time.}

  - name: full memory fires once it has lasted
    interval: 1m
    input_series:
      - {series: 'gpumond_gpu_memory_used_bytes{instance="a",gpu="3"}', values: 96x10}
      - {series: 'gpumond_gpu_memory_free_bytes{instance="a",gpu="3"}', values: 4x10}
      - {series: 'gpumond_gpu_memory_used_bytes{instance="b",gpu="3"}', values: 94x10}
      - {series: 'gpumond_gpu_memory_free_bytes{instance="b",gpu="3"}', values: 6x10}
    alert_rule_test:
      - {alertname: GpuMemoryNearlyFull, eval_time: 4m, exp_alerts: []}
      - alertname: GpuMemoryNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", severity: info}
            exp_annotations: {summary: GPU 3 of a has 96% of its memory in use.}

  - name: much memory held idle names its holder
    interval: 1m
    input_series:
      - {series: 'gpumond_owner_memory_bytes{instance="a",gpu="3",user="u1"}', values: 4294967296x31}
      - {series: 'gpumond_owner_idle_seconds{instance="a",gpu="3",user="u1"}', values: 0+60x31}
      - {series: 'gpumond_owner_memory_bytes{instance="b",gpu="3",user="u1"}', values: 500000000x31}
      - {series: 'gpumond_owner_idle_seconds{instance="b",gpu="3",user="u1"}', values: 0+60x31}
    alert_rule_test:
      - {alertname: GpuMemoryHeldIdle, eval_time: 29m, exp_alerts: []}
      - alertname: GpuMemoryHeldIdle
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", user: u1, severity: info}
            exp_annotations: {summary: u1 holds 4GiB idle on GPU 3 of a.}

  - name: a daemon that is gone, or cannot write
    interval: 1m
    input_series:
      - {series: 'up{job="gpumond",instance="a"}', values: 0x6}
      - {series: 'up{job="gpumond",instance="b"}', values: 1 0x5}
      - {series: 'up{job="other",instance="a"}', values: 0x6}
      - {series: 'gpumond_logging{instance="a"}', values: 0x6}
      - {series: 'gpumond_logging{instance="b"}', values: 1 0x5}
    alert_rule_test:
      - alertname: GpumondDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: gpumond, instance: a, severity: critical}
            exp_annotations: {summary: gpumond on a cannot be scraped.}
      - alertname: GpumondNotLogging
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: gpumond on a cannot write its logs.}

  - name: a job that hangs, and one that seems to for a moment
    interval: 1m
    input_series:
      - {series: 'gpumond_job_hung{instance="a",job_name="gpt",user="u1"}', values: 0 1 1 0}
      - {series: 'gpumond_job_hung{instance="a",job_name="vit",user="u1"}', values: 0 0 1 0}
    alert_rule_test:
      - {alertname: JobHung, eval_time: 1m, exp_alerts: []}
      - alertname: JobHung
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, job_name: gpt, user: u1, severity: warning}
            exp_annotations: {summary: Job gpt of u1 hangs on a. gpumond status there says where.}
      - {alertname: JobHung, eval_time: 3m, exp_alerts: []}

  - name: a job that waits on all its machines, and one that evaluates on one
    interval: 1m
    input_series:
      - {series: 'gpumond_job_waiting{instance="a",job_name="gpt",user="u1"}', values: 1x6}
      - {series: 'gpumond_job_waiting{instance="b",job_name="gpt",user="u1"}', values: 1x6}
      - {series: 'gpumond_job_waiting{instance="a",job_name="vit",user="u1"}', values: 0x6}
      - {series: 'gpumond_job_waiting{instance="b",job_name="vit",user="u1"}', values: 1x6}
    alert_rule_test:
      - {alertname: JobWaitsEverywhere, eval_time: 4m, exp_alerts: []}
      - alertname: JobWaitsEverywhere
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job_name: gpt, user: u1, severity: warning}
            exp_annotations: {summary: Job gpt of u1 waits for other ranks on each of its machines.}
