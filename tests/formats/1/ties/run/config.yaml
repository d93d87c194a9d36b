output_dir: /tmp/format-1/ties/run
seed: 0
data:
  format: {}
  root: /tmp/format-1/ties
  train: events.csv
  split:
    by: row
    eval: 0.1
    test: 0.1
  join: []
  history:
    user: user
    time: time
  on_bad_row: error
features:
  item:
    column: item
    frozen: true
    type: id
    is_list: false
    pooling: sum
    pretrained:
      format: {}
      path: vectors.csv
      key: item
  past:
    of: item
    max_length: 3
    type: history
tasks:
  clicked:
    column: clicked
    weight: 1.0
    missing: error
    type: binary
model:
  embedding_dim: 4
  hidden:
  - 4
  dropout: 0.0
  tensor_parallel: false
  type: din
  attention_hidden:
  - 32
sharding: {}
train:
  batch_size: 8
  epochs: 2
  max_steps: 6
  shuffle: true
  dense_optimizer:
    lr: 0.001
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
