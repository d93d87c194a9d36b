# The demo with the model and the loss of examples/own_model.py. Run it from the checkout's root.
extends: demo.yaml
output_dir: runs/demo_own_model
model: {type: "examples.own_model:GatedSum", embedding_dim: 24, hidden: 64}
tasks:
  clicked: {loss: "examples.own_model:focal_loss"}
train:
  # A focal loss is about a quarter of the cross-entropy, for which the default eps is made.
  sparse_optimizer: {type: adagrad, eps: 5e-5}
