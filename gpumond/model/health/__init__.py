"""How a running job is doing: its heartbeats, and the hangs and lags that they show."""
