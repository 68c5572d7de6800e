"""The watchdog: heartbeats, hangs and failures, from before the first region on."""
