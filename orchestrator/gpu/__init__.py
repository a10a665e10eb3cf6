"""GPUs, real and simulated, and the custody that puts them back."""
