"""The parts of bench_daemon.py."""
