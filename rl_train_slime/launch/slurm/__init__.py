"""The sbatch script that `rl-train plan --slurm` prints."""
