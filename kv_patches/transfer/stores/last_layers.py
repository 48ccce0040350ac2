"""Looks for NaN in a rank's KV. A NaN reaches every later layer, so each cache group's last one is enough."""

import functools

import torch

from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import logger
from kv_patches.transfer.checksum import pages, releases
from kv_patches.transfer.checksum.layers import RankLayers
from kv_patches.transfer.stores.protocols import Tables

_SLICE_BYTES = 1 << 24
"""The engine has not set this memory aside."""
_FP8_NAN = 0x7F


class LastLayers(RankLayers):
    def have_nan(self, tables: Tables, tokens: int) -> bool:
        """It reads whole blocks only, since the slots past a request's tokens hold what was there before."""
        found = []
        ranks_per_block = self.place.dcp * self._config.parallel_config.prefill_context_parallel_size
        for index, (name, size) in self._last.items():
            table = tables[index] if index < len(tables) else []
            blocks = [block for block in table[: tokens // (size * ranks_per_block)] if block != NULL_BLOCK]
            for view in self._views(name, size) if blocks else ():
                slices = torch.tensor(blocks, device=view.device).split(
                    max(1, _SLICE_BYTES // view[0].nbytes)
                )
                found += [_has_nan(view, each) for each in slices]
        return any(map(bool, found))

    @functools.cached_property
    def _last(self) -> dict[int, tuple[str, int]]:
        """By cache group, the layer and its block size."""
        last = {}
        for index, group in enumerate(self._cache_config.kv_cache_groups):
            layers = [name for name in self._modules if name in group.layer_names and self._is_targets(name)]
            if not layers or releases.is_mamba(spec := releases.spec_of(group, layers[-1])):
                continue
            try:
                self._views(layers[-1], spec.block_size)
                last[index] = layers[-1], spec.block_size
            except pages.UnknownPages as error:
                logger.warning(
                    "kv-patches: saves of cache group %d are not checked for NaN: %s", index, error
                )
        return last

    def _views(self, name: str, size: int) -> list[torch.Tensor]:
        """They are not kept, since a worker can replace its caches."""
        cache, blocks = releases.bound_cache(self._modules[name]), self._cache_config.num_blocks
        return [part.pages for part in pages.attention_parts(cache, blocks, size, pages.Share(0, 1, 1))]


def _has_nan(view: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    if view.element_size() > 1:
        return view[blocks].isnan().any()
    # These bytes may be scales or packed numbers too. A NaN from an earlier layer fills a whole row.
    return (view.view(torch.uint8)[blocks] & _FP8_NAN == _FP8_NAN).all(-1).any()
