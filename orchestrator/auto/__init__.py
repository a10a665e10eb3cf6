"""Jobs that never named sweepctl: finding whose they are, watching them, and adopting them for tuning."""
