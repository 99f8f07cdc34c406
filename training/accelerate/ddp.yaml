# accelerate launch --config_file training/accelerate/ddp.yaml training/train.py [RECIPE.yaml] [flags]
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8  # the total number of GPUs; --num_processes overrides it
