"""The `gpumond` tab of TensorBoard."""
