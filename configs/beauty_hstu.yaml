# The same question as beauty_sasrec.yaml, with HSTU's blocks. The data has no times.
extends: beauty_sasrec.yaml
output_dir: runs/beauty_hstu
model: {type: hstu, embedding_dim: 64, layers: 2, dropout: 0.3, temperature: 0.09}
