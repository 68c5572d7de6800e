"""From a log directory to answers. It needs no GPU, no daemon and no torch."""
