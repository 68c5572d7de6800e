"""The names of the alerts, and the kinds of incident that mark where one begins and ends."""

ALERTS = ("gpu_lost", "xid", "ecc", "thermal", "memory_full", "memory_idle")

FIRING, RESOLVED = "alert_firing", "alert_resolved"
