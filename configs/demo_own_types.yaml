# The demo with the three types of docs/extending.md. Run it from the checkout's root.
extends: demo.yaml
output_dir: runs/demo_own_types
features:
  item_frequency: {type: "examples.frequency_feature:Frequency", column: item}
tasks:
  seconds: {type: "examples.quantiles_task:Quantiles", percents: [10, 90]}
model: {type: "examples.wide_and_deep:WideAndDeep", hidden: 32}
