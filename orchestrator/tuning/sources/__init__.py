"""What a job says about its own work: in its output, in a log, through `measure()` or on a metrics page."""
