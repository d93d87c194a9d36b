"""From a batch and the rows that its ids looked up, to what a model takes."""

import torch

from recpatch.data.batch import NO_ID, Batch
from recpatch.models.contract import ModelInputs, ModelSpec, Sequence


def make_inputs(spec: ModelSpec, batch: Batch, looked_up: dict[str, torch.Tensor]) -> ModelInputs:
    """A sequence, and the feature whose table it shares, come with a vector for each id.

    Other features come pooled. A model that has its own table gets its sequences as ids.
    """
    unpooled = {name: sequence.max_length for name, sequence in spec.sequences.items()}
    unpooled |= dict.fromkeys(spec.unpooled, 1)
    embeddings, sequences = {}, {}
    for name, width in spec.embedding_dims.items():
        if name not in unpooled:
            embeddings[name] = looked_up[name][:, :width]
            continue
        values = batch.padded(name, unpooled[name])
        mask = values != NO_ID
        if name in looked_up:
            values = looked_up[name].new_zeros(*mask.shape, width)
            values.masked_scatter_(mask[:, :, None], looked_up[name][:, :width])
            embeddings[name] = values.sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        if name in spec.sequences:
            sequences[name] = Sequence(values, mask)
    return ModelInputs(embeddings, batch.numbers, sequences, is_filler=not batch.real_rows)
