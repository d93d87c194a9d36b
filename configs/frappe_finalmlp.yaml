# The same question as frappe_deepfm.yaml, with two gated MLPs.
extends: frappe_deepfm.yaml
output_dir: runs/frappe_finalmlp
model:
  type: finalmlp
  embedding_dim: 20
  hidden: [400]
  second_hidden: [100]
  gate_features: [user]
  second_gate_features: [item]
  heads: 5
  batch_norm: true
  dropout: 0.3
train:
  epochs: 50
  embedding_l2: 0.006
  sparse_optimizer: {type: adagrad, lr: 0.1}
  schedule: {patience: 3}
  early_stopping: {patience: 5}
  average_weights: 0.97
