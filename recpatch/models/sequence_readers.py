"""Prepare the sequences that carry features or have an encoder, for any model."""

from dataclasses import replace

import torch
from torch import nn

from recpatch.config.feature_roles import FeatureRoles
from recpatch.config.root import Config
from recpatch.config.schema.features import IdHistory, IdSequence
from recpatch.models.encoders import TIME_BUCKETS, CausalEncoder, time_buckets
from recpatch.models.inputs import pad_sequence, pool_jagged
from recpatch.models.interface import ModelInputs, ModelSpec, Sequence
from recpatch.models.jagged import Events, JaggedInputs, Tokens
from recpatch.models.layers import EMBEDDING_SCALE, FeatureProjection
from recpatch.models.table_specs import module_name


class SequenceReaders(nn.Module):
    """Checkpoints and bundles store each reader's parameters under its feature's name."""

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        super().__init__()
        self._spec = spec
        self._keeps_jagged = config.model.takes_jagged_sequences
        self._readers = {
            name: _SequenceReader(config.sequence_features[name], spec, name)
            for name in FeatureRoles(config).jagged
        }
        for name, reader in self._readers.items():
            self.add_module(module_name(name), reader)

    def forward(self, inputs: ModelInputs) -> ModelInputs:
        if not isinstance(inputs, JaggedInputs):
            return inputs
        events = {name: self._readers[name].embed(of) for name, of in inputs.events.items()}
        if self._keeps_jagged:
            return replace(inputs, events=events)
        embeddings, sequences = dict(inputs.embeddings), dict(inputs.sequences)
        for name, of_sequence in events.items():
            embeddings[name], sequences[name] = self._readers[name].read(of_sequence)
        return ModelInputs(
            {name: embeddings[name] for name in self._spec.embedding_dims},
            inputs.numbers,
            {name: sequences[name] for name in self._spec.sequences},
            inputs.is_filler,
            inputs.raw,
        )


class _SequenceReader(nn.Module):
    def __init__(self, feature: IdSequence, spec: ModelSpec, name: str) -> None:
        super().__init__()
        dim = spec.embedding_dims[name]
        self._max_length = feature.max_length
        self.features = FeatureProjection.of(spec.sequences[name].events, dim)
        self.gaps = None
        if isinstance(feature, IdHistory) and feature.time_gaps:
            self.gaps = nn.Parameter(torch.zeros(TIME_BUCKETS, dim))
        self.encoder = None
        if options := feature.encoder:
            sizes = dim, feature.max_length, options.layers, options.heads
            self.encoder = CausalEncoder(options.type, *sizes, options.dropout)
            # The states stand beside embeddings, and so start as small.
            nn.init.constant_(self.encoder.exit.weight, EMBEDDING_SCALE)

    def embed(self, events: Events) -> Events:
        """Add what each event carries to its vector."""
        values = events.values
        if self.features:
            values = values + self.features(events.features)
        if self.gaps is not None and events.times is not None:
            tokens = Tokens(events.lengths, len(values))
            # A row's first event follows the start token, and so has no gap.
            earlier = tokens.spread(events.times, torch.nan)[tokens.of_events - 1]
            values = values + self.gaps.index_select(0, time_buckets(events.times - earlier))
        return Events(values, events.lengths, times=events.times)

    def read(self, events: Events) -> tuple[torch.Tensor, Sequence]:
        """Return a vector for each row, and one for each event."""
        values, lengths = events.values, events.lengths
        if self.encoder is None:
            summary = pool_jagged(values, lengths, None, mean=True)
        else:
            tokens = Tokens(lengths, len(values))
            states = self.encoder.encode(values, events.times, tokens).float()
            summary = states.index_select(0, tokens.lasts)
            values = states.index_select(0, tokens.of_events)
        return summary, pad_sequence(values, lengths, self._max_length)
