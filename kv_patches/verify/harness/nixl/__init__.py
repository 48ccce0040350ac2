"""Several servers in one process, joined by the real `NixlConnector`, with a clock that the test moves.

    with Fleet() as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        work = job("a", 10, 4)
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        fleet.wait(31)
        client = fleet.ask(decode, work, hand_off)
        fleet.check_drained()

Real: all that is in `harness.server`, both halves of the connector, its ZMQ side channel, and NIXL's
library where it is installed. Scripted: the forward pass, the clocks, and when a read lands.
"""
