# Two CPU processes over gloo. The type says MULTI_GPU because MULTI_CPU needs MPI; train.py finds that there is
# no GPU by itself. On a machine that has one, add --set train.device=cpu.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
