# OpenWebText, with the settings of Sahoo et al., "Simple and Effective Masked Diffusion Language Models".
# Published perplexity: MDLM 22.98.
# Not run in full: tested for a few steps on substitute data.
dataset_name: Skylion007/openwebtext
train_split: train[:-100000]
validation_split: train[-100000:]
packing: true
record_layout: wrapped  # BOS, 1,022 packed tokens, EOS
tokenizer_name: openai-community/gpt2
max_seq_length: 1024
per_device_train_batch_size: 32  # 512 sequences per step on 8 devices, with the accumulation below
gradient_accumulation_steps: 2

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
