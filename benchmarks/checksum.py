"""What summing a prompt's KV costs, against only gathering the same blocks.

The caches are bfloat16, with the pages of Llama 3 8B (8 heads of 128, in blocks of 16) and of DeepSeek-V3
(576 values a token, in blocks of 64), and the blocks lie in random order. The gather is `index_select` on
each layer, in slices of the size that the sum uses. The sum's time includes fetching the result. On a CPU
the models have 4 layers, and on an accelerator their real 32 and 61. A figure is the best of 7 rounds.
It needs only torch: `python -m benchmarks.checksum --device cuda`.
"""

import argparse
import json
import time

import torch

from kv_patches.transfer.checksum import pages, sums

MODELS = {"Llama 3 8B": (32, 8, 16, 256), "DeepSeek-V3": (61, 1, 64, 576)}
TOKENS = (16, 2048, 16_384, 128_000)
ROUNDS = 7


def measure(caches, stack, tokens, device):
    size = caches[0].shape[2]
    ids = torch.randperm(len(caches[0]))[: -(-tokens // size)].tolist()
    at_once = sums._SLICE_BYTES["cpu" if device.type == "cpu" else "accelerator"] // caches[0][0].nbytes

    def gather():
        for some in sums.to_device(ids, device).split(at_once):
            for cache in caches:
                cache.index_select(0, some)
        torch.get_device_module(device).synchronize()

    contenders = [gather, lambda: sums.start([stack], [sums.BlockRun(ids, 0, size, tokens)])()]
    best = [float("inf")] * 2
    for _ in range(ROUNDS):
        for index, run in enumerate(contenders):
            start = time.perf_counter()
            run()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device, results = parser.parse_args().device, []
    torch.manual_seed(0)
    torch.set_num_threads(1)  # As in a worker.
    for name, (layers, heads, size, row) in MODELS.items():
        blocks = TOKENS[-1] // size + 1
        caches = [
            torch.ones(blocks, heads, size, row, dtype=torch.bfloat16, device=device)
            for _ in range(4 if device.type == "cpu" else layers)
        ]
        stack = sums.Stack(
            [pages.attention_parts(each, blocks, size, pages.Share(0, 1, 1))[0] for each in caches]
        )
        for tokens in TOKENS:
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            gather, total = measure(caches, stack, tokens, device)
            line = f"{name}, {tokens:,} tokens: gather {gather * 1e3:.2f} ms, sum {total * 1e3:.2f} ms"
            if device.type == "cuda":
                line += (
                    f", {(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) >> 20} MiB more"
                )
            print(line)
            target = 2 if tokens >= 2048 else None
            results.append(
                {
                    "name": f"sum / gather, {name}, {tokens:,} tokens",
                    "ratio": total / gather,
                    "target": target,
                    "better": "lower",
                }
            )
        del caches, stack
    print(json.dumps(results))


if __name__ == "__main__":
    main()
