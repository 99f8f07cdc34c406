# accelerate launch --config_file training/accelerate/fsdp.yaml training/train.py [RECIPE.yaml] [flags]
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8  # the total number of GPUs; --num_processes overrides it
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # false keeps layers gathered for the backward pass: less communication, more memory
  fsdp_activation_checkpointing: false
