"""The way to CUDA, through torch and the driver. Nothing here initialises it or waits for it."""
