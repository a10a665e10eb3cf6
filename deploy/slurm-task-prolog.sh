#!/bin/sh
# For slurm.conf's TaskProlog: tell a job, in its output, if it did not get the setting that it asked for.
note="${SWEEPCTL_HOME:-/var/lib/sweepctl}/slurm/$SLURM_JOB_ID.note"
if [ "${SLURM_STEP_ID:-0}${SLURM_LOCALID:-0}" = 00 ] && [ -r "$note" ]; then
    sed 's/^/print sweepctl: /' "$note"
fi
exit 0
