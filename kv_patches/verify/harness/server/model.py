"""The forward pass. Its layers read and write the runner's own caches, where the runner points them.

With the right KV, each layer arrives at the states of `answers`. A slot that was never written, was
overwritten or belongs to another request changes the state, and so every later token.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.distributed import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.layers.pooler import PoolingParamsUpdate
from vllm.sequence import IntermediateTensors
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker import mamba_utils

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server.adapters import Adapters
from kv_patches.verify.harness.server.answers import START, VOCABULARY, mix, rank, shift, states
from kv_patches.verify.harness.server.media import Vision

TOKEN, STATE, POSITION, SHIFT, LIKELIEST, ONE = range(6)
"""The columns of a hidden state. The last two survive the normalizing of an embedding."""


class BatchRow(NamedTuple):
    """One request of a step, as the runner describes it to the kernels."""

    tokens: range
    """Its place in the flat batch."""
    context: int
    """The tokens that count as computed."""
    table: list[int]
    slots: list[int]
    accepted: int | None
    """In a step that checks drafts: how many tokens the request's last step gave."""


class _Builder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        AttentionMetadataBuilder.__init__(self, kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Any = None,
        num_decode_draft_tokens_cpu: Any = None,
        **options: object,
    ) -> list[BatchRow]:
        step, rows = common_attn_metadata, []
        lengths, tables, slots = (
            step.seq_lens.tolist(),
            step.block_table_tensor.tolist(),
            step.slot_mapping.tolist(),
        )
        for index, (start, end) in enumerate(itertools.pairwise(step.query_start_loc.tolist())):
            has_drafts = num_decode_draft_tokens_cpu is not None and num_decode_draft_tokens_cpu[index] >= 0
            accepted = int(num_accepted_tokens[index]) if has_drafts else None
            context = lengths[index] - (end - start)
            rows.append(BatchRow(range(start, end), context, tables[index], slots[start:end], accepted))
        return rows


class _RecurrentBuilder(_Builder, GDNAttentionMetadataBuilder):
    """The runners give the counts of accepted tokens only to the builders that they know."""

    reorder_batch_threshold = 1


class _Backend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_builder_cls = staticmethod(lambda: _Builder)

    @staticmethod
    def get_kv_cache_shape(num_blocks: int, block_size: int, *args: Any, **kwargs: Any) -> tuple[int, ...]:
        return num_blocks, 1, block_size, 2


class _RecurrentBackend(_Backend):
    get_builder_cls = staticmethod(lambda: _RecurrentBuilder)


class CacheKernel:
    """An attention backend's kernel that stores keys and values, each of which is one number here."""

    def __init__(self, view: Callable[[Any], Any]) -> None:
        """`view` gives a layer's cache as an array by block, head, offset, and key or value."""
        self._view = view

    def do_kv_cache_update(self, layer: object, key: Any, value: Any, cache: Any, slots: Any) -> None:
        view = self._view(cache)
        blocks, offsets = np.divmod(slots.numpy(), view.shape[2])
        view[blocks, :, offsets] = torch.cat([key, value], -1).numpy()


class Layer(torch.nn.Module):
    impl: CacheKernel | None = None
    head_size = head_size_v = 1

    def __init__(self, name: str, block_size: int) -> None:
        super().__init__()
        self.name, self.block_size = name, block_size
        self.written: set[int] = set()
        """The blocks that the last step wrote to."""

    @property
    def cache(self) -> Any:
        cache = self.kv_cache
        while not isinstance(cache, torch.Tensor):  # Releases nest it in different ways.
            cache = cache[0]
        return cache.numpy()

    def run(self, row: BatchRow, hidden: list[list[int]]) -> None:
        raise NotImplementedError

    def blocks(self, table: Sequence[int], positions: range) -> set[int]:
        """Those that a load of these positions fills."""
        raise NotImplementedError

    def load(self, table: Sequence[int], positions: range, chain: Sequence[int]) -> None:
        """`chain` is as `answers.states` gives it."""
        raise NotImplementedError

    def lacks(self, table: Sequence[int], prompt: Sequence[int], end: int) -> str | None:
        """What is wrong with these blocks as the KV of `prompt`, for a request that has reached `end`."""
        return None if table else f"0 blocks for {len(prompt)} tokens"

    @staticmethod
    def advance(hidden: list[int], before: int) -> int:
        """If this layer disagrees with the one before, both are wrong from here on."""
        state = mix(before, hidden[TOKEN] + hidden[SHIFT], hidden[POSITION])
        hidden[STATE] = state if hidden[STATE] in (0, state) else mix(state, hidden[STATE])
        return hidden[STATE]


class Attention(Layer, AttentionLayerBase):
    """A slot holds the states before and after its token, so each one that is read must fit the next."""

    def __init__(self, name: str, block_size: int, window: int | None) -> None:
        super().__init__(name, block_size)
        self.window = window

    def get_attn_backend(self) -> type:
        return _Backend

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return engine.attention_layer(self.block_size, self.window)

    get_kv_cache_config = get_kv_cache_spec

    def context(self, position: int) -> range:
        """The earlier positions that it reads."""
        return range(max(0, position - self.window + 1) if self.window else 0, position)

    def read(self, table: Sequence[int], positions: range) -> list[list[int]]:
        blocks, offsets = np.divmod(np.array(positions, int), self.block_size)
        return self.cache[np.array(table, int)[blocks], 0, offsets].astype(int).tolist()

    def run(self, row: BatchRow, hidden: list[list[int]]) -> None:
        cache = self.cache
        context = self.read(row.table, self.context(row.context))
        before = context[0][0] if context and self.context(row.context).start else START
        for start, end in context:
            before = end if start == before else mix(before, start, end)
        for index, slot in zip(row.tokens, row.slots, strict=True):
            block, offset = divmod(slot, self.block_size)
            cache[block, 0, offset] = before, (before := self.advance(hidden[index], before))
            self.written.add(block)

    def blocks(self, table: Sequence[int], positions: range) -> set[int]:
        return {table[position // self.block_size] for position in positions} - {0}

    def load(self, table: Sequence[int], positions: range, chain: Sequence[int]) -> None:
        cache = self.cache
        for position in positions:
            if block := table[position // self.block_size]:
                cache[block, 0, position % self.block_size] = chain[position : position + 2]

    def lacks(self, table: Sequence[int], prompt: Sequence[int], end: int) -> str | None:
        if len(table) * self.block_size < len(prompt):
            return f"{len(table)} blocks for {len(prompt)} tokens"
        needed, right = range(self.context(end).start, len(prompt)), states(prompt)
        is_right = self.read(table, needed) == [right[at : at + 2] for at in needed]
        return None if is_right else "blocks that do not hold its prompt"


class Recurrent(Layer, MambaBase):
    """As Mamba and GDN do, it keeps a state for each draft, and goes on from the last that was accepted."""

    def __init__(self, name: str, block_size: int, tokens_per_state: int | None) -> None:
        super().__init__(name, block_size)
        self._tokens_per_state = tokens_per_state or engine.MAX_MODEL_LEN

    @property
    def mamba_type(self) -> Any:
        """From 0.36 the runner reads the second state of a Mamba2 layer. Linear attention has only one."""
        needs_two = hasattr(mamba_utils, "_mamba2_ssm_scale_pages") and len(self.get_state_dtype()) < 2
        return type(MambaSpec.mamba_type).LINEAR if needs_two else MambaSpec.mamba_type

    def _states_at(self, table: Sequence[int], end: int) -> Sequence[int]:
        """The blocks of a request that has reached `end`. The runner copies its state there beforehand."""
        return table[(end - 1) // self._tokens_per_state :]

    def get_attn_backend(self) -> type:
        return _RecurrentBackend

    def get_state_shape(self) -> tuple[tuple[int], ...]:
        return ((2 * self.block_size,),)  # The size of an attention layer's block.

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return (torch.float32,)

    def run(self, row: BatchRow, hidden: list[list[int]]) -> None:
        cache, table = self.cache, self._states_at(row.table, row.context + len(row.tokens))
        state = int(cache[table[(row.accepted or 1) - 1], 0]) if row.context else START
        for count, index in enumerate(row.tokens):
            block = table[count if row.accepted else 0]
            cache[block, 0] = state = self.advance(hidden[index], state)
            self.written.add(block)

    def blocks(self, table: Sequence[int], positions: range) -> set[int]:
        return {self._states_at(table, positions.stop)[0]} if positions else set()

    def load(self, table: Sequence[int], positions: range, chain: Sequence[int]) -> None:
        self.cache[self._states_at(table, positions.stop)[0], 0] = chain[positions.stop]


class _LastToken(torch.nn.Module):
    def get_supported_tasks(self) -> set[str]:
        return {"embed"}

    def get_pooling_updates(self, task: str) -> Any:
        return PoolingParamsUpdate()

    def forward(self, hidden_states: Any, pooling_metadata: Any) -> Any:
        return hidden_states[pooling_metadata.get_pooling_cursor().last_token_indices_gpu]


_LOGITS = torch.tensor(
    [
        [-rank(state, token) if token < VOCABULARY else -1000 for token in range(engine.VOCAB_SIZE)]
        for state in range(VOCABULARY)
    ],
    dtype=torch.float32,
)


class ScriptedModel(torch.nn.Module, Vision):
    """One PP stage, with one layer of each of the setup's kinds."""

    is_dummy_run = False

    def __init__(self, vllm_config: Any, setup: engine.Setup) -> None:
        super().__init__()
        self._stage = get_pp_group()
        count = len(setup.windows) + setup.recurrent
        names = (f"layers.{self._stage.rank_in_group * count + index}" for index in range(count))
        self.stack: list[Layer] = [Attention(next(names), setup.block_size, each) for each in setup.windows]
        self.stack += [Recurrent(name, setup.block_size, setup.recurrent_block_size) for name in names]
        vllm_config.compilation_config.static_forward_context.update({each.name: each for each in self.stack})
        self.is_pooling_model = setup.pooling
        self.pooler = _LastToken()
        self.supports_multimodal = bool(setup.encoder_cache)
        self.adapters = Adapters(setup.max_loras)

    def forward(
        self,
        input_ids: Any,
        positions: Any,
        intermediate_tensors: Any = None,
        inputs_embeds: Any = None,
        **others: object,
    ) -> Any:
        hidden = intermediate_tensors["hidden"] if intermediate_tensors else inputs_embeds
        values = (self.embed_input_ids(input_ids) if hidden is None else hidden).int().tolist()
        rows = {} if self.is_dummy_run else get_forward_context().attn_metadata
        self._place(values, positions, rows.get(self.stack[0].name, ()))
        for layer in self.stack:
            # A request may read a prefix that another writes in the same step.
            for row in sorted(rows.get(layer.name, ()), key=lambda row: row.context):
                layer.run(row, values)
        for each in values:
            each[LIKELIEST], each[ONE] = each[STATE] % VOCABULARY, 1
        hidden = torch.tensor(values, dtype=torch.float32)
        return hidden if self._stage.is_last_rank else IntermediateTensors({"hidden": hidden})

    def _place(self, hidden: list[list[int]], positions: Any, rows: Sequence[BatchRow]) -> None:
        given, adapters = (
            positions.T.tolist() if positions.ndim > 1 else positions.tolist(),
            self.adapters.by_token,
        )
        for row in rows:
            for at, index in enumerate(row.tokens, row.context):
                position, mrope = (at, given[index]) if positions.ndim > 1 else (given[index], ())
                hidden[index][POSITION] = position
                hidden[index][SHIFT] = shift(at, mrope, int(adapters[index]) if len(adapters) else 0)

    def embed_input_ids(
        self, input_ids: Any, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Any:
        if not self.is_dummy_run and (lowest := int(input_ids.min())) < 0:
            raise Fault(f"the token id {lowest} reached the model")
        hidden = torch.zeros(len(input_ids), engine.HIDDEN_SIZE)
        hidden[:, TOKEN] = input_ids
        if multimodal_embeddings:
            hidden[is_multimodal] = torch.cat(multimodal_embeddings)
        return hidden

    def compute_logits(self, hidden_states: Any) -> Any:
        return _LOGITS[hidden_states[:, LIKELIEST].long()]

    def get_mamba_state_copy_func(self) -> tuple[Any, ...]:
        return (get_temporal_copy_spec,)

    def get_mamba_state_copy_funcs(self, kinds: Sequence[object]) -> dict[object, tuple[Any, ...]]:
        return dict.fromkeys(kinds, self.get_mamba_state_copy_func())

    def make_empty_intermediate_tensors(self, batch_size: int, *placement: object, **named: object) -> Any:
        return IntermediateTensors({"hidden": torch.zeros(batch_size, engine.HIDDEN_SIZE)})


def drafts(last: Sequence[float], token: int, count: int) -> Iterator[int]:
    """What a good draft model proposes after the hidden state `last` and the token sampled from it."""
    state, position = int(last[STATE]), int(last[POSITION])
    for _ in range(count):
        position += 1
        state = mix(state, token + int(last[SHIFT]), position)
        is_wrong = state % 7 < 2
        yield (token := (state + is_wrong) % VOCABULARY)
