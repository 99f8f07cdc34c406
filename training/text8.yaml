# text8, with the settings of Schiff et al., "Simple Guidance Mechanisms for Discrete Diffusion Models".
# Published, in bits per character: MDLM 1.39; UDLM 1.44 (add --process uniform).
# Not run in full: tested for a few steps on substitute data.
dataset_name: afmck/text8
validation_split: test
packing: true
tokenizer_name: char
max_seq_length: 256
per_device_train_batch_size: 64  # 512 sequences per step on 8 devices

model_size: base
adaln_size: 128
hidden_act: gelu_tanh
local_mixing: 0
dropout: 0.1
given_probability: 0
training_loss: nelbo
keep_best_weights: false
optim: adamw_torch_fused
adam_beta2: 0.999
learning_rate: 3.0e-4
lr_scheduler_type: constant_with_warmup
warmup_steps: 2500
max_steps: 1000000
ema_power: 100  # a window of about 10,000 steps at the end
save_steps: 10000
