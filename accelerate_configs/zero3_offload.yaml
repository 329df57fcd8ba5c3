# DeepSpeed ZeRO-3 shards the weights too, and keeps them and the optimizer in host memory: the least GPU memory.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8
same_network: true
deepspeed_config:
  deepspeed_multinode_launcher: standard  # one launcher on each machine; the default would start pdsh
  zero_stage: 3
  offload_optimizer_device: cpu  # none keeps it on the GPU
  offload_param_device: cpu
  zero3_init_flag: false  # engine.py shards each block as it is built
