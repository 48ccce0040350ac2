"""Decode legs that carry stand-ins for their images, as a router makes them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from kv_patches.scheduler.load_deadlock import GIVEN_UP
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Job
from kv_patches.verify.harness.server import media
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.simulation import Scenario, Simulation

PIXELS, EMBEDDINGS = "pixels", "embeddings"
FILLER, SHAPE, TOKEN_IDS = "filler", "shape", "token ids"
"""A filler is made-up embeddings of the image's shape, which are the same for every image."""


def features(images: Sequence[Image], form: str) -> list[Any]:
    """What the engine is given for the images, when they are sent in that form."""
    if form == TOKEN_IDS:
        return []
    made = [
        media.feature(image._replace(content=-1) if form in (FILLER, SHAPE) else image) for image in images
    ]
    for feature in made:
        if form == SHAPE:
            feature.is_metadata_only = True
        elif form != PIXELS:
            feature.data["image_embeds"] = feature.data["pixels"]
            feature.identifier += "-embedded"
    return made


@dataclasses.dataclass(frozen=True)
class StandInJob(Job):
    """The peer has the KV of `images`, and says nothing of them, as a stock prefill server does."""

    form: str = FILLER

    def request(self, turn: int) -> dict[str, Any]:
        fields = super().request(turn)
        fields["sampling_params"].extra_args = {"kv_transfer_params": {"do_remote_prefill": True}}
        return fields | {"mm_features": features(self.images, self.form) or None}


def with_stand_ins(job: Job, form: str = FILLER) -> StandInJob:
    return StandInJob(**vars(job), form=form)


class StandInSimulation(Simulation):
    """A request with a stand-in may end with an error, if something took its KV away."""

    def __init__(self, setup: Setup, *jobs: Job, **options: Any) -> None:
        setup = dataclasses.replace(setup, transfer=setup.transfer or peer.transfer("kv_consumer"))
        self._given_up_before = GIVEN_UP.count
        super().__init__(Scenario(setup, jobs, **options))

    def _breach_of_policy(self, client: Any) -> str | None:
        return None if client.failed and self._has_lost_kv(client) else super()._breach_of_policy(client)

    def _has_lost_kv(self, client: Any) -> bool:
        job, request = client.job, client.request
        if not isinstance(job, StandInJob) or job.form == PIXELS:
            return False
        end, load = max(image.offset + image.length for image in job.images), job.transfers.load
        is_whole = load is not None and min(load.tokens, len(job.prompt) - 1) >= end
        is_unloaded = request.num_preemptions or GIVEN_UP.count > self._given_up_before
        # A failed load damages those that share its prefix too.
        return bool(not is_whole or is_unloaded or self.peer.failed)
