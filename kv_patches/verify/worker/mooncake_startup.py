import socket
import threading

from kv_patches.verify import Fault
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet
from kv_patches.verify.harness.mooncake.network import make_bootstrap_server


def reproduce() -> str:
    with MooncakeFleet() as fleet:
        fleet.network.busy_until = 12
        if fleet.through(fleet.start("kv_producer"), fleet.start("kv_consumer"), 1) is not LegResult.RIGHT:
            raise Fault("after a slow registration the prefill server does not serve")

    errors: list[Exception] = []

    def start(port: int) -> None:
        try:
            make_bootstrap_server(port).start()
        except (OSError, RuntimeError) as error:
            errors.append(error)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        starting = threading.Thread(target=start, args=(taken.getsockname()[1],), daemon=True)
        starting.start()
        starting.join(10)
    if not errors:
        raise Fault("the bootstrap server's port is taken, and the prefill worker waits for it")
    return "a worker outlasted a slow bootstrap server, and a port that was taken stopped start-up"
