"""Runs a pipeline's kernels on the CPU, which checks their indices and arithmetic without a GPU."""
