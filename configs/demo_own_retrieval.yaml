# Which item will a user click next? The model is examples/gru4rec.py, so run this in a clone.
output_dir: runs/demo_own_retrieval
data:
  root: data/demo
  train: events.csv
  join: [{path: items.csv, key: item}]
  history: {user: user, time: timestamp}
  split: {by: last}
features:
  item: {type: id}
  tags: {type: id, separator: "|", pooling: mean}
  clicks: {type: history, of: item, max_length: 20, where: {column: clicked}}
tasks:
  next_click: {type: retrieval, item: item, negatives: 256}
model: {type: "examples.gru4rec:GRU4Rec", embedding_dim: 32}
train:
  batch_size: 32
  epochs: 5
  dense_optimizer: {type: adam, lr: 1e-2}
