"""The names of the alerts, and the kinds of incident that mark where one begins and ends."""

JOB_HUNG = "job_hung"
GPU_ALERTS = ("gpu_lost", "xid", "ecc", "thermal", "memory_full", "memory_idle")
ALERTS = (*GPU_ALERTS, JOB_HUNG)

FIRING, RESOLVED = "alert_firing", "alert_resolved"
