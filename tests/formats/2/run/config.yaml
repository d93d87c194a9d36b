output_dir: /tmp/format-2/run
seed: 0
data:
  format: {}
  root: /tmp/format-2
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
    ties: file_order
  on_bad_row: error
features:
  item:
    type: id
    column: item
    frozen: false
    zch: 16
    is_list: false
    pooling: sum
  tag:
    type: id
    column: tag
    frozen: false
    is_list: false
    pooling: sum
  stars:
    type: number
    column: stars
    transform: standardize
    flag_missing: false
  past:
    type: history
    of: item
    max_length: 3
tasks:
  next_item:
    type: retrieval
    item: item
    k:
    - 3
    mask_seen: true
    negatives: 4
    item_features:
    - item
    - tag
model:
  type: hstu
  embedding_dim: 4
  layers: 1
  heads: 2
  dropout: 0.0
sharding: {}
train:
  batch_size: 4
  epochs: 2
  max_steps: 6
  shuffle: true
  dense_optimizer:
    type: adam
    lr: 0.001
    eps: 1.0e-08
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.0
  sparse_optimizer:
    type: adagrad
    lr: 0.05
  schedule:
    warmup_steps: 0
    decay: none
    final_factor: 0.0
  embedding_l2: 0.0
  precision: fp32
  all_to_all: fp32
  log_every: 1
  keep_checkpoints: 1
  warm_start: /tmp/format-2b/earlier
  timeout_s: 1800.0
  profile: false
