# For layers too wide for one GPU. Add --set train.tensor_parallel=2, or any size that divides num_processes:
# neighbouring GPUs then split each block, and FSDP2 shards their parts among the groups.
# Keep a group within one machine. With ddp.yaml instead, each group has a copy of the model.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 4
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
