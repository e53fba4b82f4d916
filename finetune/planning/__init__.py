"""From hosts, model sizes and a workload to a Plan, or to why nothing fits. No MLX, no MPI."""
