"""What runs on our own thread: marks become finished regions, totals, points and the log."""
