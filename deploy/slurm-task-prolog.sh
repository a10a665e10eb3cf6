#!/bin/sh
# For slurm.conf's TaskProlog: tell a job, in its output, if it did not get the setting that it asked for.
# It is optional. Leave it out where Pyxis runs containers: they lack this file, and their tasks would fail.
note="${SWEEPCTL_HOME:-/var/lib/sweepctl}/slurm/$SLURM_JOB_ID.note"
case "${SLURM_STEP_ID:-0}/${SLURM_LOCALID:-0}" in  # a batch script has no step id, or from 26.05 has -5
    0/0 | -5/0) [ -r "$note" ] && sed 's/^/print sweepctl: /' "$note" ;;
esac
exit 0
