"""The latency of standalone stages, beside the orchestrated pipeline. Needs vllm-omni 0.26.0.

    tools/loopback python -m benchmarks.omni_stages

Both sides are real `vllm serve --omni` servers on CPU, with the weightless thinker and vocoder of
the tests, and move the same payload through Mooncake over loopback TCP. The orchestrated side is
stock. On the standalone side the client coordinates: a chat, and then its handle to the vocoder.

One request is in flight at a time, the two sides take turns at going first, and every pair of
answers must be the same audio. The figure is the ratio of the medians. The models cost next to
nothing and the thinker decodes 5 tokens, so it is nearly all overhead.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.e2e.omni_standalone.rig import OmniServer, chat_audio, toy, write_model
from tests.e2e.server import running

TARGET = 1.2
WARM_UP, ROUNDS = 5, 60
# The toy thinker adds 100 kB to its payload for each w0.
PROMPTS = {"1 MB": "w0 " * 10, "15 MB": "w0 " * 150}


def measure(contenders, prompt):
    """The median seconds of each."""
    seconds = {contender: [] for contender in contenders}
    for turn in range(WARM_UP + ROUNDS):
        answers = set()
        for contender in contenders[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            answers.add(contender(prompt))
            seconds[contender].append(time.perf_counter() - start)
        if len(answers) > 1:
            raise SystemExit("The standalone stages gave other audio than the orchestrated pipeline")
    return [statistics.median(each[WARM_UP:]) for each in seconds.values()]


def main():
    with tempfile.TemporaryDirectory() as name:
        model = write_model(Path(name) / "model")
        quiet = "--disable-log-stats"
        stock = OmniServer(model, "stock", toy(), quiet, patches="0")
        thinker = OmniServer(model, "thinker", toy(), quiet, stage=0)
        vocoder = OmniServer(model, "vocoder", toy(), quiet, stage=1)

        def orchestrated(prompt):
            return chat_audio(stock.chat(prompt))

        def standalone(prompt):
            return vocoder.run(kv_transfer_params=thinker.handle(prompt)).raise_for_status().content

        with running(stock, thinker, vocoder):
            rows = {size: measure([orchestrated, standalone], prompt) for size, prompt in PROMPTS.items()}

    print(f"{'payload':>8} {'orchestrated':>13} {'standalone':>11} {'ratio':>6}")
    results = []
    for size, (together, apart) in rows.items():
        ratio = round(apart / together, 3)
        print(f"{size:>8} {together * 1000:>10.1f} ms {apart * 1000:>8.1f} ms {ratio:>6.2f}")
        results.append(
            {
                "name": f"Omni stages over orchestrated, {size}",
                "ratio": ratio,
                "target": TARGET,
                "better": "lower",
            }
        )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
