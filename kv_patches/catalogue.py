"""Every patch of every engine, for the commands and the tools. A server does not import this."""

from kv_patches import listing
from kv_patches.runtime.engines import ENGINES
from kv_patches.runtime.selection import Catalogue

CATALOGUE = Catalogue(listing.load(ENGINES))
