"""The TorchRec classes that several patches hook."""

BAGS = "torchrec.distributed.embeddingbag:ShardedEmbeddingBagCollection"
SEQUENCES = "torchrec.distributed.embedding:ShardedEmbeddingCollection"
ZCH_BAGS = "torchrec.distributed.mc_embeddingbag:ShardedManagedCollisionEmbeddingBagCollection"
ZCH_SEQUENCES = "torchrec.distributed.mc_embedding:ShardedManagedCollisionEmbeddingCollection"
ZCH_BASE = (
    "torchrec.distributed.mc_embedding_modules:BaseShardedManagedCollisionEmbeddingCollection"
)
ZCH_ID_MAPS = "torchrec.distributed.mc_modules:ShardedManagedCollisionCollection"
ZCH_ID_MAP = "torchrec.modules.mc_modules:MCHManagedCollisionModule"
KERNELS = "torchrec.distributed.batched_embedding_kernel"
