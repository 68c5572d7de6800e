"""From logs to answers: read, analyse, findings, views. It needs no GPU, daemon or torch."""
