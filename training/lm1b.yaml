# One Billion Word, with the settings of Sahoo et al. (MDLM) and Schiff et al. (UDLM).
# Published perplexity: MDLM 27.04; UDLM 31.28 (add --process uniform).
# Not run in full: tested for a few steps on substitute data.
dataset_name: billion-word-benchmark/lm1b
dataset_revision: refs/convert/parquet  # the main branch is a script, which `datasets` does not run
validation_split: test
packing: false
record_layout: padded  # [CLS] sentence [SEP] [PAD]..., with no loss on the padding
tokenizer_name: google-bert/bert-base-uncased
max_seq_length: 128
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
