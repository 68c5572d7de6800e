"""NVML, called in a helper process so that its hangs and crashes stay there."""
