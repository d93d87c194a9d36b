# Will a user give a movie at least 4 stars? Data: ml-latest-small, by GroupLens.
output_dir: runs/movielens_deepfm
data:
  root: data/ml-latest-small
  train: ratings.csv
  split: {by: row, eval: 0.1, test: 0.1}
  join: [{path: movies.csv, key: movieId}]
features:
  userId: {type: id}
  movieId: {type: id}
  genres: {type: id, separator: "|", pooling: mean}
tasks:
  liked: {type: binary, column: rating, at_least: 4, group_by: userId}
model: {type: deepfm, embedding_dim: 16, hidden: [256, 128]}
train:
  batch_size: 1024
  epochs: 3
  embedding_l2: 0.0001
