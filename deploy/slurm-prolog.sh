#!/bin/sh
# For slurm.conf's Prolog: give a job the setting that it asks for with --comment=sweepctl:clock=1200,cap=400.
# Slurm drains a node whose prolog fails, so this one never does: the job then runs without the setting.
case "$SLURM_JOB_COMMENT" in *sweepctl:*) ;; *) exit 0 ;; esac
export PATH=/usr/local/bin:/usr/bin:/bin  # Slurm sets none. Add the folder of squeue, if it is elsewhere.
/opt/sweepctl/bin/sweepctl slurm prolog
exit 0
