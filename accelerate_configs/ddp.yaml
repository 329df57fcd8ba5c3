# Every GPU holds the whole model: the fastest, when it fits. Give your count with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
