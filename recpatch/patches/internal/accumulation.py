"""What `recpatch.no_sync` needs of the patches. Importing this loads TorchRec."""

from recpatch.patches._accumulation import Accumulation, accumulation_of
from recpatch.patches._deferred_lookups import forget_deferred_rows
from recpatch.patches._live_pipelines import gate_pipelines
from recpatch.patches._record import warn_once

__all__ = ["Accumulation", "accumulation_of", "forget_deferred_rows", "gate_pipelines", "warn_once"]
