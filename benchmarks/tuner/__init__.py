"""The tuner's decisions on recordings and on modelled jobs. docs/tuner-method.md holds the figures."""
