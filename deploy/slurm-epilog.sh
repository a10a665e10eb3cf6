#!/bin/sh
# For slurm.conf's Epilog: end the lease that the prolog took for the job, if it took one.
# Where the daemon keeps an account of the node, this also ends the job's output with its energy.
export PATH=/usr/local/bin:/usr/bin:/bin  # Slurm sets none. Add the folder of scontrol, if it is elsewhere.
/opt/sweepctl/bin/sweepctl slurm epilog
# Then put back whatever a job that was killed outright left changed. A hold stays.
# If a GPU cannot be restored this fails, and Slurm drains the node.
exec /opt/sweepctl/bin/sweepctl restore --wait 10s --skip-busy
