from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Job, job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.stand_ins import StandInSimulation, with_stand_ins


def _leg(content: int, loaded: int, arrives: int = 0) -> Job:
    text = job("a", 14, 4, Transfers(Load(loaded)), arrives=arrives, request_id=f"image-{content}")
    return with_stand_ins(text.with_images(Image(2, 8, content)))


def reproduce() -> str:
    cases = {
        "a load that ended inside the image": [_leg(1, loaded=4)],
        "two images with the same stand-in": [_leg(1, loaded=14), _leg(2, loaded=14, arrives=10)],
    }
    for cause, jobs in cases.items():
        try:
            StandInSimulation(Setup(encoder_cache=16, prefix_caching=True), *jobs).run()
        except Fault as fault:
            raise Fault(f"after {cause}, {fault}") from fault
    return "each request with a stand-in got the answer for its own image, or an error if its KV was missing"
