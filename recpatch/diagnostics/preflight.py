"""The checks of a config that need torch, but neither the data nor TorchRec."""

from recpatch.config.root import Config
from recpatch.tasks.own_metric import import_metrics
from recpatch.tasks.pointwise import import_loss


def check_setup(config: Config, device_type: str) -> None:
    """Raise UserError if the user's code cannot be used, or the device lacks an option."""
    with config.locating_errors("model"):
        config.model.check_buildable()
    for name in config.pointwise_tasks:
        import_loss(config, name)
        import_metrics(config, name)
    if device_type != "cuda":
        _reject_gpu_options(config)


def _reject_gpu_options(config: Config) -> None:
    optimizer, key = config.train.sparse_optimizer, ("train", "sparse_optimizer")
    if optimizer.type == "adam":
        problem = "FBGEMM has adam for GPUs only; on a CPU use adagrad, rowwise_adagrad or sgd"
        raise config.error((*key, "type"), problem)
    if config.train.all_to_all == "bf16":
        raise config.error(("train", "all_to_all"), "TorchRec has bf16 for GPUs only; use fp16")
    if optimizer.weight_decay:
        problem = "FBGEMM would ignore it on a CPU; use train.embedding_l2"
        raise config.error((*key, "weight_decay"), problem)
