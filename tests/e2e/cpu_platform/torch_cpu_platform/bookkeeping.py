"""The kernels of vLLM's standalone CPU runner, for greedy sampling without draft tokens.

`mapping` gives, for each row of the batch, the request's index in the runner's own tables.
"""

import torch


def _rows(mapping, query_start_loc):
    starts = query_start_loc.tolist()
    for row, request in enumerate(mapping.tolist()):
        if request >= 0:
            yield row, request, starts[row], starts[row + 1]


def gather_block_table_cpu(block_table, output, mapping, *_):
    output[: len(mapping)] = block_table[mapping.long()]


def compute_slot_mapping_cpu(block_table, slots, mapping, query_start_loc, positions, block_size, _, padding):
    slots.fill_(padding)
    for _, request, start, end in _rows(mapping, query_start_loc):
        new = positions[start:end]
        slots[start:end] = block_table[request, new // block_size].long() * block_size + new % block_size


def prepare_prefill_inputs_cpu(input_ids, _, mapping, query_start_loc, tokens, prefill_len, computed):
    for _, request, start, end in _rows(mapping, query_start_loc):
        done = int(computed[request])
        if done < prefill_len[request]:
            input_ids[start:end] = tokens[request, done : done + end - start]


def prepare_pos_seq_lens_cpu(mapping, query_start_loc, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, request, start, end in _rows(mapping, query_start_loc):
        done = int(computed[request])
        seq_lens[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def prepare_mrope_positions_cpu(
    positions, of_prompts, deltas, mapping, query_start_loc, prefill_len, computed
):
    axes = len(positions)
    for _, request, start, end in _rows(mapping, query_start_loc):
        done = int(computed[request])
        if done < prefill_len[request]:
            positions[:, start:end] = of_prompts[
                request * axes : (request + 1) * axes, done : done + end - start
            ]
        else:
            positions[:, start:end] = torch.arange(done, done + end - start) + deltas[request]


def combine_sampled_and_draft_tokens_cpu(
    input_ids, mapping, last, query_start_loc, seq_lens, prefill_len, *_
):
    for row, request, _, end in _rows(mapping, query_start_loc):
        if seq_lens[row] > prefill_len[request]:
            input_ids[end - 1] = last[request, 0]
    return query_start_loc[1 : len(mapping) + 1].long() - 1


def post_update_cpu(
    mapping, computed, last, _, sampled, num_sampled, rejected, query_start_loc, tokens, total
):
    for row, request, start, end in _rows(mapping, query_start_loc):
        if num_sampled[row]:
            last[request] = tokens[request, total[request]] = sampled[row, 0]
            total[request] += 1
        computed[request] += end - start - rejected[row]


def apply_logit_bias_cpu(logits, mapping, positions, num_allowed, _, num_biases, __, ___, *stopping):
    """Only `min_tokens`, which vllm-router sets on a prefill leg."""
    min_lens, num_stops, _, stops, _ = stopping
    for row, request in enumerate(mapping.tolist()):
        if num_allowed[request] or num_biases[request]:
            raise NotImplementedError("this platform has no allowed_token_ids or logit_bias")
        if positions[row] + 1 < min_lens[request]:
            logits[row, stops[request, : num_stops[request]].long()] = -torch.inf


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


KERNELS = {name: kernel for name, kernel in vars().items() if name.endswith("_cpu")}
