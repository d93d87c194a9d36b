"""What is in the data, for `recpatch check`."""

from collections import Counter

import numpy as np

from recpatch.data.columns.ids import MISSING
from recpatch.data.features.encoder import Encoder, codes_by_feature
from recpatch.data.features.statistics import IdCounts
from recpatch.data.prepare.parsed_data import ParsedData
from recpatch.utils.formatting import format_table


def describe_data(raw: ParsedData, encoder: Encoder) -> str:
    config = encoder.config
    sizes, missing, distinct = (
        Counter[str](),
        Counter[str](),
        {name: IdCounts() for name in config.features},
    )
    for rows in raw.rows("train"):
        sizes["train"] += len(rows)
        for name, codes in codes_by_feature(config, rows).items():
            distinct[name].add(codes[codes != MISSING])
            owners = np.arange(len(rows)).repeat(
                rows.bags[name].lengths if name in rows.bags else 1
            )
            missing[name] += len(rows) - len(np.unique(owners[codes != MISSING]))
        for name in config.number_features:
            values = rows.matrices["numbers"][:, config.number_columns.index(name)] + 0.0
            distinct[name].add(values[~np.isnan(values)].view(np.int64))
            missing[name] += int(np.isnan(values).sum())
    seen = {name: counts.result()[0] for name, counts in distinct.items() if name in missing}

    looked_up, unseen = Counter[str](), Counter[str]()
    for held_out in raw.set_names[1:]:
        for rows in raw.rows(held_out):
            sizes[held_out] += len(rows)
            for name, codes in codes_by_feature(config, rows).items():
                if held_out == "eval" and config.features[name].type in ("id", "sequence"):
                    codes = codes[codes != MISSING]
                    sharers = [
                        known
                        for other, known in seen.items()
                        if config.table_of(other) == config.table_of(name)
                    ]
                    looked_up[name] += len(codes)
                    unseen[name] += int(np.isin(codes, np.concatenate(sharers), invert=True).sum())

    def share(count: int, total: int) -> str | None:
        return f"{count / total:.2%}" if total else None

    features = (
        [
            name,
            feature.type,
            len(seen[name]),
            share(missing[name], sizes["train"]),
            share(unseen[name], looked_up[name]),
        ]
        for name, feature in config.features.items()
        if name in seen
    )
    blocks = [
        "Rows: " + ", ".join(f"{count:,} {name}" for name, count in sizes.items()),
        format_table(
            ["feature", "type", "distinct", "missing", "eval ids unseen in training"], features
        ),
    ]
    if config.labelled_tasks and not config.data.negatives:
        tasks = (
            [n, config.tasks[n].type, encoder.label_moments(n)[0]] for n in config.labelled_tasks
        )
        blocks.append(format_table(["task", "type", "label rate or mean"], tasks))
    return "\n\n".join(blocks)
