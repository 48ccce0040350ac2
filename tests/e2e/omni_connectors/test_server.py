"""A client disconnects from a real two-stage server whose workers are processes of their own."""

import os
import re
import signal

import pytest

pytest.importorskip("httpx")

from tests.e2e.omni_standalone.rig import OmniServer, chat_audio, chat_body, codes_in, toy, write_model
from tests.e2e.server import Process, running


@pytest.mark.patch("omni.abort-leak", "omni.standalone")
def test_a_disconnect_removes_the_payload_that_a_finished_stage_left(tmp_path, device, files):
    """The toy pipeline runs on the releases that have standalone stages."""
    patches = os.environ.get("KV_PATCHES", "1")
    deploy = toy(by_handle=False) | {"distributed_executor_backend": "mp"}
    server = OmniServer(write_model(tmp_path / "model"), "server", deploy, device=device, patches=patches)
    with running(server):
        vocoder = int(re.search(r"\(StageEngineCoreProc_stage1\w* pid=(\d+)", server.output())[1])
        assert os.getpgid(vocoder) == server.pid
        os.kill(vocoder, signal.SIGSTOP)
        body, headers = chat_body("w3 w4 w9", stream=True), {"X-Request-Id": files.tag}
        with server.http.stream("POST", "/v1/chat/completions", json=body, headers=headers):
            server.wait_until(lambda: len(files()) == 2, "the thinker's segment and its lock file")
        server.wait_until(lambda: not files(), "the aborted request's files to go")
        # The thinker's worker discarded it, two processes away from the API server.
        assert server.metric("kv_patches_omni_aborted_payloads_total") == 1
        os.kill(vocoder, signal.SIGCONT)
        assert codes_in(chat_audio(server.chat("w3 w4 w9"))) == [3, 4, 9, 10, 11, 12, 13]
        # An orderly end, so that the executor removes its own queues from /dev/shm.
        Process.stop(server, grace_s=20)
