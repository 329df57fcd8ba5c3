# One GPU of any kind that torch supports.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_processes: 1
