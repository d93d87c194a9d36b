# The same question as beauty_sasrec.yaml. An item's vector also has its brand and categories.
extends: beauty_sasrec.yaml
output_dir: runs/beauty_attributes
data:
  join: [{path: items.csv, key: item}]
features:
  attributes: {type: id, separator: "|", pooling: mean}
