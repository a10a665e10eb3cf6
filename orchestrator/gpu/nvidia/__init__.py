"""Real NVIDIA GPUs, through NVML."""
