# Weights, gradients and optimizer state are sharded block by block. Works with every optimizer and objective.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # false keeps weights gathered until backward: faster, more memory
