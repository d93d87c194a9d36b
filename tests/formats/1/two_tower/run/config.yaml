output_dir: /tmp/format-1/two_tower/run
seed: 0
data:
  format: {}
  root: /tmp/format-1/two_tower
  train: events.csv
  split:
    by: last
    eval: 0.0
    test: 0.0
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
    is_list: false
    pooling: sum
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
  tags:
    column: tags
    frozen: false
    type: id
    separator: '|'
    is_list: false
    pooling: mean
  price:
    type: number
    column: price
    transform: standardize
    flag_missing: false
tasks:
  next_item:
    type: retrieval
    item: item
    k:
    - 3
    mask_seen: true
model:
  embedding_dim: 4
  hidden: []
  dropout: 0.0
  type: two_tower
  item_features:
  - item
  - price
  - tags
  temperature: 0.1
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
