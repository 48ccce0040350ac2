"""Every patch, in the order in which patches on one module are applied."""

from kv_patches import connectors, scheduler, worker
from kv_patches.connectors.unfixed import UNFIXED
from kv_patches.omni import connectors as omni_connectors
from kv_patches.omni import standalone
from kv_patches.runtime.selection import Catalogue

CATALOGUE = Catalogue(
    patches=(
        *scheduler.PATCHES,
        *worker.PATCHES,
        *connectors.PATCHES,
        *omni_connectors.PATCHES,
        *standalone.PATCHES,
    ),
    unfixed=UNFIXED,
)
