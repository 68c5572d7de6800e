"""nvidia-smi in loop mode, for where NVML cannot be used."""
