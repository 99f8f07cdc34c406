# On each machine: accelerate launch --config_file training/accelerate/ddp_multi_node.yaml \
#     --machine_rank N --main_process_ip FIRST_MACHINE training/train.py [RECIPE.yaml] [flags]
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # the total number of GPUs; --num_processes overrides it
main_process_port: 29500
rdzv_backend: static
same_network: true
