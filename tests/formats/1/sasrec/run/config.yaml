output_dir: /tmp/format-1/sasrec/run
seed: 0
data:
  format: {}
  root: /tmp/format-1/sasrec
  train: events.csv
  split:
    by: last
    eval: 0.0
    test: 0.0
  join: []
  history:
    user: user
    time: time
  on_bad_row: error
features:
  item:
    column: item
    frozen: false
    type: id
    is_list: false
    pooling: sum
  past:
    of: item
    max_length: 3
    type: history
tasks:
  next_item:
    type: retrieval
    item: item
    k:
    - 3
    mask_seen: false
model:
  embedding_dim: 4
  type: sasrec
  layers: 1
  heads: 2
  dropout: 0.0
sharding: {}
train:
  batch_size: 8
  epochs: 2
  max_steps: 6
  shuffle: true
  dense_optimizer:
    lr: 0.01
    eps: 1.0e-08
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.0
    type: adam
  sparse_optimizer:
    lr: 0.05
    type: adagrad
  schedule:
    warmup_steps: 0
    decay: none
    final_factor: 0.0
  precision: fp32
  all_to_all: fp32
  log_every: 1
  keep_checkpoints: 1
  timeout_s: 1800.0
  profile: false
