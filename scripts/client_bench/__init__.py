"""The parts of bench_client.py."""
