"""The outputs of the daemon. Each takes Samples through the Sink protocol."""
