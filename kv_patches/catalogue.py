"""Every patch, in the order in which patches on one module are applied."""

from kv_patches import connectors, scheduler, worker
from kv_patches.omni import connectors as omni_connectors
from kv_patches.omni import standalone
from kv_patches.runtime.selection import Catalogue
from kv_patches.worker import transfers

CATALOGUE = Catalogue(
    patches=(
        *scheduler.PATCHES,
        *worker.PATCHES,
        *connectors.PATCHES,
        *transfers.PATCHES,
        *omni_connectors.PATCHES,
        *standalone.PATCHES,
    ),
    retired=(),
)
