"""What the benchmark commands share: workloads, peers, checks, the timer and the tables."""
