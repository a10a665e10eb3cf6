"""The built-in GPU workloads. Importing them needs no GPU; CuPy loads when one is prepared."""
