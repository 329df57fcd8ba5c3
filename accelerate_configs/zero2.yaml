# DeepSpeed ZeRO-2 shards gradients and optimizer state. zero_stage: 1 shards only the state.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 2
