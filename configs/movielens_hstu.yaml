# The same question as movielens_sasrec.yaml, with HSTU, which also reads the ratings' times.
extends: movielens_sasrec.yaml
output_dir: runs/movielens_hstu
model: {type: hstu}
