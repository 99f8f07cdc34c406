# QM9, with the settings of Schiff et al., "Simple Guidance Mechanisms for Discrete Diffusion Models".
# Published perplexity: MDLM 2.12; UDLM 2.02 (add --process uniform). This recipe also scores the EOS padding: see docs/maths.md.
# Not run in full: tested for a few steps on substitute data.
dataset_name: yairschiff/qm9
text_column: canonical_smiles
validation_fraction: 0.05
tokenizer_name: smiles
max_seq_length: 32
per_device_train_batch_size: 512  # 2,048 sequences per step on 4 devices

model_size: base
adaln_size: 128
hidden_act: gelu_tanh
local_mixing: 0
absolute_positions: 0
dropout: 0.1
given_probability: 0
training_loss: nelbo
keep_best_weights: false
optim: adamw_torch_fused
adam_beta2: 0.999
learning_rate: 3.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr: 3.0e-6}
warmup_steps: 1000
max_steps: 25000
