#!/bin/sh
# For slurm.conf's Epilog: put back whatever a job that was killed outright left changed.
# If a GPU cannot be restored this fails, and Slurm drains the node.
exec /opt/sweepctl/bin/sweepctl restore --wait 10s --skip-busy
