# The demo with the raw columns and the metrics of docs/extending.md. Run it from the checkout's root.
extends: demo.yaml
output_dir: runs/demo_own_metrics
tasks:
  clicked:
    metrics:
      precision_at_1: {function: "examples.daily_rhythm:top_is_positive", group_by: user, direction: max}
model: {type: "examples.daily_rhythm:DailyRhythm"}
train:
  early_stopping: {metric: clicked.precision_at_1}
