"""The running jobs of a log directory, read at a bounded cost. Their logs are not trusted."""
