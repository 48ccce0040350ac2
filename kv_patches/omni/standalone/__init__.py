"""`vllm serve MODEL --omni --standalone --stage-id N` runs one stage of a pipeline as a server.

adapter, flags     what is wrapped, and the command line
stage, engine      one stage's config, and the engine that runs it
routes, run, chat  HTTP; `bodies`, `codes`, `models`, `sampling` and `senders` check what comes in
handoff            what the next stage needs: codes, or a handle with a signature (`signatures`)
scheduler, worker  the engine's side of a handle; `fetcher` and `outbox` move the payloads
"""
