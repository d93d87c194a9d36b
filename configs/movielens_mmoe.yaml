# Three tasks at once, from experts that are dealt out over the ranks.
extends: movielens_deepfm.yaml
output_dir: runs/movielens_mmoe
tasks:
  loved: {type: binary, column: rating, at_least: 5, weight: 0.5}
  stars: {type: regression, column: rating, weight: 0.5}
model: {type: mmoe, hidden: [128, 64], experts: 4, top_k: 2, expert_parallel: true}
