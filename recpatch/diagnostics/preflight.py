"""The checks of a config that need torch, but neither the data nor TorchRec."""

from recpatch.config.schema.root import Config
from recpatch.models.registry import check_model
from recpatch.tasks.pointwise import import_loss


def check_setup(config: Config, device_type: str) -> None:
    check_model(config)
    for name in config.labelled_tasks:
        import_loss(config, name)
    sparse, path = config.train.sparse_optimizer, ("train", "sparse_optimizer")
    if device_type != "cuda" and sparse.type == "adam":
        problem = "FBGEMM has adam for GPUs only; on a CPU use adagrad, rowwise_adagrad or sgd"
        raise config.error((*path, "type"), problem)
    if device_type != "cuda" and config.train.all_to_all == "bf16":
        raise config.error(("train", "all_to_all"), "TorchRec has bf16 for GPUs only; use fp16")
    if device_type != "cuda" and sparse.weight_decay:
        raise config.error((*path, "weight_decay"), "FBGEMM would ignore it on a CPU; remove it")
