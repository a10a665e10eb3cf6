"""The tuner's decisions on recordings and on modelled jobs. docs/benchmarks.md holds the figures."""
