output_dir: /tmp/format-1/run
seed: 0
data:
  format: {}
  root: /tmp/format-1
  train: events.csv
  split:
    by: row
    eval: 0.1
    test: 0.1
  join:
  - format: {}
    path: items.csv
    key: item
  history:
    user: user
    time: time
  on_bad_row: error
features:
  user:
    column: user
    frozen: false
    type: id
    zch: 16
    is_list: false
    pooling: sum
  item:
    column: item
    frozen: false
    type: id
    is_list: false
    pooling: sum
  tags:
    column: tags
    frozen: false
    type: id
    hash: 5
    separator: '|'
    is_list: false
    pooling: sum
  past:
    of: item
    max_length: 3
    type: history
  price:
    type: number
    column: price
    transform: standardize
    flag_missing: false
tasks:
  clicked:
    column: clicked
    weight: 1.0
    missing: error
    type: binary
model:
  embedding_dim: 2
  hidden: []
  dropout: 0.0
  tensor_parallel: false
  type: dcnv2
  cross_layers: 1
sharding: {}
train:
  batch_size: 8
  epochs: 2
  max_steps: 3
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
