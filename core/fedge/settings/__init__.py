"""The schemas of settings files. They check values, and do nothing else."""
