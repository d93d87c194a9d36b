output_dir: /tmp/format-1/zch/run
seed: 0
data:
  format: {}
  root: /tmp/format-1/zch
  train: events.csv
  split:
    by: row
    eval: 0.1
    test: 0.1
  join: []
  on_bad_row: error
features:
  user:
    column: user
    frozen: false
    type: id
    zch: 8
    is_list: false
    pooling: sum
  item:
    column: item
    frozen: false
    type: id
    is_list: false
    pooling: sum
  viewed:
    of: item
    max_length: 2
    type: sequence
    column: viewed
    separator: '|'
  tags:
    column: tags
    frozen: false
    type: id
    separator: '|'
    is_list: false
    weights: tag_weights
    pooling: mean
  age:
    column: age
    frozen: false
    type: bucket
    buckets: 4
  weekday:
    column: time
    frozen: false
    type: time
    part: weekday
  price:
    type: number
    column: price
    transform: log1p
    flag_missing: true
tasks:
  clicked:
    column: clicked
    weight: 1.0
    missing: error
    type: binary
  seconds:
    column: seconds
    weight: 0.5
    missing: error
    type: regression
model:
  embedding_dim: 2
  hidden:
  - 4
  dropout: 0.0
  tensor_parallel: false
  type: deepfm
sharding: {}
train:
  batch_size: 8
  epochs: 2
  max_steps: 6
  shuffle: false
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
