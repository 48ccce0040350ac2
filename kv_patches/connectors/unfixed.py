"""Faults that are known, leave a line in the log, and have no patch. `kv-patches explain` names them."""

from kv_patches.runtime import Unfixed

_NIXL: tuple[Unfixed, ...] = ()


_MOONCAKE: tuple[Unfixed, ...] = ()


_CACHES: tuple[Unfixed, ...] = ()


_STORES: tuple[Unfixed, ...] = ()


_ASCEND: tuple[Unfixed, ...] = ()


_OMNI: tuple[Unfixed, ...] = ()


UNFIXED = (*_NIXL, *_MOONCAKE, *_CACHES, *_STORES, *_ASCEND, *_OMNI)
