# Will a user open an app in this context? Data: Frappe (Baltrunas et al., 2015), as split by BARS.
output_dir: runs/frappe_deepfm
data:
  root: data/frappe
  train: train.csv
  eval: valid.csv
  test: test.csv
features:
  user: {type: id}
  item: {type: id}
  daytime: {type: id}
  weekday: {type: id}
  isweekend: {type: id}
  homework: {type: id}
  cost: {type: id}
  weather: {type: id}
  country: {type: id}
  city: {type: id}
tasks:
  label: {type: binary}
model: {type: deepfm, embedding_dim: 10, hidden: [256, 128], batch_norm: true, dropout: 0.2}
train:
  batch_size: 4096
  epochs: 30
  embedding_l2: 0.003
  sparse_optimizer: {type: adagrad, lr: 0.05}
  schedule: {decay: plateau, patience: 2}
  early_stopping: {metric: auc, patience: 4}
  log_every: 50
