"""Recording a few steps through torch.profiler, when asked to. docs/capture.md describes it."""
