"""A whole server in one process, with a model whose right answers are known.

Real: the engine core, the scheduler, each PP stage's worker and model runner with their samplers,
the aggregator, `MultiConnector`, and the output processor with its Prometheus statistics.
Scripted: the forward pass (`model`, `drafter`), the device, the ranks' transport (`executor`) and
the other server (`peer`).
"""
