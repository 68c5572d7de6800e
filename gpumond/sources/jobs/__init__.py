"""The running jobs for the daemon, read by a process of their own."""
