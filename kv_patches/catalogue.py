"""Every patch, in the order in which patches on one module are applied."""

from kv_patches import dcp, scheduler
from kv_patches.omni import connectors, standalone
from kv_patches.runtime.selection import Catalogue
from kv_patches.worker import reports, transfers

CATALOGUE = Catalogue(
    patches=(
        *scheduler.PATCHES,
        *reports.PATCHES,
        *transfers.PATCHES,
        *dcp.PATCHES,
        *connectors.PATCHES,
        *standalone.PATCHES,
    ),
    retired=(),
)
