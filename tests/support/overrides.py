"""Overrides of the `shop` config that several test files use."""

_LOG = "data.history={user: user, time: timestamp}"

# A run that learns nothing, so that its checkpoint holds the weights that it started from.
STILL = ["train.max_steps=1", "train.dense_optimizer.lr=0", "train.sparse_optimizer.lr=0"]

HISTORY = [_LOG, "features.item={type: id}"]
PAST = "features.past={type: history, of: item, max_length: 5}"
SASREC = [
    *HISTORY,
    "data.split={by: last}",
    "features={item: {type: id}, past: {type: history, of: item, max_length: 5}}",
    "tasks={next: {type: retrieval, item: item}}",
    "model={type: sasrec, embedding_dim: 8}",
]

_RETRIEVAL = [
    _LOG,
    "data.split={by: last}",
    "tasks={next: {type: retrieval, item: item, k: [1, 10], mask_seen: true}}",
]
_HISTORY_FEATURE = "features.history={type: history, of: item, max_length: 5}"
# Each shipped model, with its parallel layers on.
MODELS = {
    "deepfm": ["model.tensor_parallel=true", "model.hidden=[7, 5, 4]"],
    "dlrm": ["model={type: dlrm, hidden: [7, 5], tensor_parallel: true}"],
    "dcnv2": ["model={type: dcnv2, hidden: [2], tensor_parallel: true}"],
    "din": [
        _LOG,
        _HISTORY_FEATURE,
        "model={type: din, embedding_dim: 6, hidden: [7, 5], tensor_parallel: true}",
    ],
    "finalmlp": [
        "model={type: finalmlp, hidden: [7, 4], second_hidden: [6], heads: 2, gate_hidden: [3]}",
        "model.gate_features=[user]",
        "model.tensor_parallel=true",
    ],
    "mmoe": [
        "model={type: mmoe, hidden: [8], experts: 5, balance_weight: 0.5, expert_parallel: true}"
    ],
    "ple": ["model={type: ple, hidden: [8], tower_hidden: [4]}"],
    "sasrec": [
        *_RETRIEVAL,
        "features={item: {type: id}}",
        _HISTORY_FEATURE,
        "model={type: sasrec, embedding_dim: 8}",
        "train.batch_size=131",
    ],
    "two_tower": [
        *_RETRIEVAL,
        "features.item={type: id}",
        _HISTORY_FEATURE,
        "model={type: two_tower, embedding_dim: 6, hidden: [5], item_features: [tags, price]}",
    ],
}
