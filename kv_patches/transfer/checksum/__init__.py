"""Checks that the bytes of a load are those that the prefill server handed off.

`checks` asks for the sums in the scheduler, and `rank` makes them in each worker, from `pages` and `sums`.
`messages` has what travels between the servers, and `verdicts` compares it with what the load left behind.
"""
