"""When the jobs that wait in Slurm or Kubernetes will start, and what would start them sooner."""
