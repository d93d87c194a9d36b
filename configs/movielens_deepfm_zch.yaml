# The same, with movies in a zero-collision table, which needs no vocabulary.
extends: movielens_deepfm.yaml
output_dir: runs/movielens_deepfm_zch
features:
  movieId: {zch: 20000}
sharding: {genres: row_wise}
