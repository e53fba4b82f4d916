"""Start-up, collectives, probing and liveness: the only user of `mx.distributed` and mpi4py."""
