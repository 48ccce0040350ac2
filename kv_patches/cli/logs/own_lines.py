"""Every warning and error that the package logs or raises. A test fails when one is missing here.

Keep the message of a line whose words change, since a fleet's logs come from several versions.
"""

from kv_patches.cli.logs.diagnosis import Depth, Observation, OwnLine
from kv_patches.runtime import Message

_CHECK_THE_PEER = (
    "Check that the peer is alive and not frozen or overloaded, and read its log for the same time. "
    "If it is well, test the network with `kv-patches probe`"
)
_CHECK_THE_STORE = (
    "Check the store's servers and the network to them. A traceback below the line has the error"
)
_REPORT_IT = "If it comes again, report it with the lines around it"

_START_UP = (
    OwnLine(
        "A patch is not on, or the server refuses to start with it",
        cause="This build lacks what the patch needs, or its code differs from what the patch expects",
        advice="`kv-patches status` there says why. Install a kv-patches that supports the build, or leave "
        "the patch out of KV_PATCHES",
        messages=(
            "kv-patches: ... is unsupported: ",
            "kv-patches: ... is incompatible: ",
            "Install a kv-patches that supports this build",
        ),
    ),
    OwnLine(
        "The server refuses the value of KV_PATCHES",
        cause="A word in it names nothing",
        advice="Correct it as the line suggests",
        messages=("is not the name of a patch",),
    ),
    OwnLine(
        "Some patches run untested",
        cause="The engine is newer than every release that this kv-patches was tested on",
        advice="Run `kv-patches verify` on that build",
        messages=("is newer than the support table and shows no sign of an upstream fix",),
    ),
    OwnLine(
        "The package's metrics may be inexact. Requests are not affected",
        cause="A process cannot share its numbers, or the package does not know the connector's config",
        advice="Go by the log. The line has the error",
        messages=(
            "counts as active, since the config is unfamiliar",
            "/metrics will miss this process's numbers",
        ),
    ),
    OwnLine(
        "A patch stands aside, and the engine behaves as stock does there",
        cause="The patch is not proved safe with this connector, release or config",
        advice="The line names the setting. Change it if you need the patch",
        messages=(
            "worker.multi-connector-transfers stands aside",
            "scheduler.queued-session stands aside",
            "omni.spinning-sender stands aside",
            "defines no asynchronous write, so this sender spins",
            "the stock code plans transfers",
            "so the stock code plans its transfers",
        ),
    ),
    OwnLine(
        "A prefill server of vllm-ascend can stop for good when its pool fills",
        cause="Preemption is not proved safe with this connector or config, so it stays off",
        advice="Keep max_num_seqs low enough for that many whole prompts to fit the KV cache",
        messages=("kv-patches: preemption stays off",),
    ),
    OwnLine(
        "The server refuses a config with which it would give wrong tokens or die",
        cause="The connector of this release cannot transfer this cache, or between these sizes",
        advice="Change the setting that the line names",
        messages=(
            "MooncakeConnectorV1 cannot transfer this model's cache",
            "kv-patches: with enable_kv_nz, this connector would load",
            "kv-patches: cannot transfer KV from ",
            "OffloadingConnector miscounts blocks with DCP or PCP",
        ),
    ),
    OwnLine(
        "A setting is ignored",
        cause="Its value is not valid, or does not work with this kind of server",
        advice="Correct or remove the setting that the line names",
        messages=(
            "kv-patches: ... must be a positive number, not ",
            "kv-patches: async_chunk is set",
            "kv-patches: model_runner is v2",
        ),
    ),
    OwnLine(
        "A worker or a peer lacks a patch that this server counts on",
        cause="It has no kv-patches, an earlier version, or another value of KV_PATCHES",
        advice="Give every server, and every node of one, the same package and KV_PATCHES",
        messages=("kv-patches: a worker is not patched", "a decode server does not say how it shards KV"),
    ),
)

_SCHEDULER = (
    Observation(
        "A prefill server has handed off blocks that it had freed, so the decode server may hang, die or "
        "give wrong tokens",
        cause="It preempted the request in its last step, and the patch for that is not on",
        advice="Add scheduler.kv-delivery to this server's KV_PATCHES",
        messages=("kv-patches: request ... hands off freed blocks",),
        patch="scheduler.kv-delivery",
    ),
    OwnLine(
        "A load is taking long, and its request waits with its blocks",
        cause="The peer or the store is slow or silent, or a rank has not reported",
        advice=_CHECK_THE_PEER,
        messages=("kv-patches: the load of request ... is overdue",),
    ),
    OwnLine(
        "A finished request's blocks are still held for a transfer",
        cause="No decode server has read the hand-off yet, or a save has not ended",
        advice="Look for a queue on the decode servers, or a router that drops requests between the legs. "
        "With a store, check the store",
        messages=("kv-patches: the ... of request ... is overdue",),
        is_fallback=True,
    ),
    OwnLine(
        "Requests have failed or were computed again, as kv_load_failure_policy says",
        cause="The connector has reported that their loads failed",
        advice="The connector's lines before this one say why",
        messages=("kv-patches: KV load failure (failure_policy=",),
    ),
    OwnLine(
        "A request has ended with an error, and the server goes on",
        cause="The server could not compute it rightly, for the reason that the line gives",
        advice="Do as the line says. If a load failed first, look for the cause of that",
        messages=("kv-patches: failed request ",),
    ),
    OwnLine(
        "A request's hand-off was not loaded",
        cause="Its kv_transfer_params are incomplete, used up, or for another prompt or KV "
        "layout. The line says which",
        advice="Check that the router sends both legs the same prompt and passes the parameters on whole and "
        "once, and that both servers have the same model and config",
        messages=(
            "kv-patches: refused the hand-off of request",
            "kv-patches: refused the pull of request",
            "kv-patches: refused a pull: ",
            "kv-patches: the prefill leg of request ... had another prompt",
        ),
    ),
    OwnLine(
        "A connector reports an aborted request's transfers in another way than was expected",
        cause="It sends one report where two were awaited, or two where one was. The scheduler has adapted",
        advice="Nothing, if it comes once. Otherwise report it, with the connector's name",
        messages=(
            "the connector reported both the load and the save of aborted request",
            "kv-patches: no longer waiting for the ... report of aborted request",
        ),
    ),
    OwnLine(
        "The requests that share one load did not get their copy of its KV",
        cause="The copy on the device raised an error, which the traceback shows",
        advice=_REPORT_IT,
        messages=("kv-patches: could not copy the loaded KV to requests",),
    ),
    OwnLine(
        "MultiConnector's children do not go together",
        cause="They report from different numbers of ranks, or answer a request with the same parameters",
        advice="Use one child for prefill and decode, and children that report from every rank",
        messages=(
            "MultiConnector's children report from different numbers of ranks",
            "two children of MultiConnector answer request",
        ),
    ),
)

_CHECKSUM = (
    OwnLine(
        "A load has delivered wrong KV",
        cause="The bytes that the load left behind are not those that the prefill server handed off",
        advice="Take that pair out of service, and run `kv-patches probe` on it. If all mismatches name one "
        "peer or rank, suspect its NIC or device",
        messages=("KV checksum mismatch",),
        replaces="KV checksum mismatch",
        patch="worker.kv-checksum",
        depth=Depth.CAUSE,
    ),
    OwnLine(
        "A load could not be checked",
        cause="The peer sent no checksum that fits, or this cache could not be summed. The line says which",
        advice="Turn kv_checksum on in both servers. With `require`, such a load counts as failed",
        messages=(
            "kv-patches: kv_checksum requires a check",
            "kv-patches: could not sum the KV of",
            "kv-patches: cache group ... cannot be checksummed",
        ),
    ),
)

_NIXL = (
    OwnLine(
        "Loads from a prefill server have timed out",
        cause="It was silent for kv_load_timeout: it is frozen, overloaded or gone, or the "
        "path to it is broken",
        advice=_CHECK_THE_PEER,
        messages=(
            "kv-patches: the load of request ... gave no sign of its KV for",
            "kv-patches: the load of request ... has failed: it took over",
        ),
        depth=Depth.FAILURE,
    ),
    OwnLine(
        "Loads from a prefill server have failed",
        cause="It has restarted since the hand-off, or NIXL has lost its connection to it",
        advice="Look for a restart of that server. New requests shake hands with it again",
        messages=("kv-patches: the load of request ... has restarted or is cut off",),
        depth=Depth.FAILURE,
    ),
    OwnLine(
        "A NIXL read has failed or could not be posted",
        cause="NIXL returned the error that the line or its traceback shows",
        advice=_CHECK_THE_PEER,
        messages=(
            "kv-patches: the load of request ... has failed with ",
            "kv-patches: the load of request ... has failed, since it cannot be read",
            "kv-patches: NIXL has not released a failed read",
        ),
    ),
    OwnLine(
        "A transfer was refused, since it would have given wrong KV",
        cause="The two servers' blocks or layouts do not fit, or the hand-off is no longer "
        "valid. The line says which",
        advice="Do as the line says. Otherwise give both servers the same block size and cache layout",
        messages=(
            "kv-patches: the load of request ... has failed: ",
            "kv-patches: request ... is not written: ",
            "kv-patches: refused the KV transfer of request",
        ),
        is_fallback=True,
    ),
    OwnLine(
        "A prefill server keeps a hand-off's blocks until its lease ends",
        cause="It could not be told that they are no longer needed",
        advice="Nothing, if that server is gone. Otherwise check that its side channel can be reached",
        messages=("will keep a read's blocks for the lease",),
    ),
    OwnLine(
        "A NIXL handshake was refused, and the side channel goes on",
        cause="The caller is no decode server, or takes this server to have other ranks than it has",
        advice="Keep health checks and scanners off the side channel's port, and check the router's tp_size",
        messages=("kv-patches: refused a NIXL handshake",),
    ),
)

_MOONCAKE = (
    OwnLine(
        "Pulls from a prefill server have failed",
        cause="It refused them or failed to write, or it is frozen, gone or cut off. The line says which",
        advice=_CHECK_THE_PEER,
        messages=("kv-patches: the pulls of ... have failed: ",),
        depth=Depth.FAILURE,
    ),
    OwnLine(
        "A Mooncake bootstrap server cannot be asked, or does not know the engine",
        cause="The prefill server is down, slow or has restarted, or the router names a "
        "wrong address or engine_id",
        advice="Check that server and its VLLM_MOONCAKE_BOOTSTRAP_PORT. After a restart, the router needs "
        "its new engine_id, unless the config fixes one",
        messages=(
            "kv-patches: cannot ask the bootstrap server",
            "Failed to find remote engine_id ... from bootstrap servers ",
            "kv-patches: Mooncake's bootstrap server is slow",
            "kv-patches: cannot register with Mooncake's bootstrap server",
        ),
        depth=Depth.CAUSE,
    ),
    OwnLine(
        "A prefill server does not start",
        cause="The port of its Mooncake bootstrap server is taken",
        advice="Give each prefill server of a host its own VLLM_MOONCAKE_BOOTSTRAP_PORT",
        messages=("kv-patches: Mooncake's bootstrap server cannot listen on port",),
    ),
    OwnLine(
        "A pull was given up, since its prefill leg did not finish in time",
        cause="That leg never came to this server, or waited longer than VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
        advice="Check that the router sends both legs with one transfer_id, and look at this server's queue",
        messages=(Message("Timeout waiting for P side ready", within="pulls.py:"),),
        replaces="Timeout waiting for P side ready",
    ),
    OwnLine(
        "A prefill server could not serve a pull",
        cause="The pull could not be decoded, or raised the error that the line shows",
        advice="Check that both servers run the same release of vLLM",
        messages=("Error processing Mooncake xfer request",),
    ),
    OwnLine(
        "A decode server's pool has lost the blocks of failed pulls",
        cause="A late write may still land in them, and the transfer engine could not be replaced to stop it",
        advice="Restart this server if its pool fills",
        messages=("the blocks of failed Mooncake pulls stay taken",),
    ),
)

_ASCEND = (
    OwnLine(
        "A peer does not answer, so the transfers with it fail",
        cause="It is frozen or gone, or its handshake port cannot be reached",
        advice=_CHECK_THE_PEER,
        messages=(
            "kv-patches: cannot ask '",
            "kv-patches: tcp://... has not answered in ",
            "kv-patches: could not tell ... that request ... has failed",
        ),
        depth=Depth.CAUSE,
    ),
    OwnLine(
        "A load has failed, since its KV was gone",
        cause="The decode leg came after the prefill server's lease had ended, or that server has restarted",
        advice="Look for a restart, or for a long queue between the two legs",
        messages=("kv-patches: the prefill server had freed this request's KV",),
        depth=Depth.CAUSE,
    ),
    OwnLine(
        "A layerwise load has failed, since no prefill server took the request",
        cause="The proxy did not send the prefill leg, or the prefill server has lost it",
        advice="Read the logs of the proxy and of the prefill servers for that request",
        messages=(
            "kv-patches: the proxy has sent no prefill leg",
            "kv-patches: no prefill server has had request",
            "kv-patches: no prefill server has sent request",
        ),
    ),
    OwnLine(
        "A layerwise load has failed on the prefill server",
        cause="A write failed there, or the request was preempted before its layers had been sent",
        advice="Read the prefill server's log for that request. If it preempts often, lower its max_num_seqs",
        messages=(
            "kv-patches: a prefill rank has failed to send request",
            "fails, since a step needs its unsent blocks",
        ),
    ),
)

_STORES = (
    OwnLine(
        "The KV store fails or is slow, so requests lose their hits, fail their loads or are not saved",
        cause="A call to the store raised an error, or did not end in time",
        advice=_CHECK_THE_STORE,
        messages=(
            "kv-patches: a lookup in the store failed",
            "kv-patches: the KV store did not answer a lookup",
            "kv-patches: the KV store is unreachable",
            "kv-patches: the load of request ... from the store failed",
            "kv-patches: the load of a layer from the store failed",
            "kv-patches: LMCache no longer has the first chunk of a hit",
            "kv-patches: a save to the store failed",
        ),
    ),
    OwnLine(
        "A stalled transfer of the KV store holds blocks, or holds up a step",
        cause="The store may still read or write those blocks, so they cannot be used again until it ends",
        advice=_CHECK_THE_STORE,
        messages=(
            "kv-patches: a step still waits for a save",
            "kv-patches: a get from the KV store timed out",
            "kv-patches: could not repeat a get that has timed out",
        ),
    ),
    OwnLine(
        "KV goes to the store without the check for NaN, as it does on stock",
        cause="The check does not know this cache's layout, or raised the error that the line shows",
        advice="Report it, with the model and the attention backend",
        messages=("are not checked for NaN", "kv-patches: a save could not be checked for NaN"),
    ),
    OwnLine(
        "A copy to or from the offloading medium has failed, and the server goes on",
        cause="The medium is full or has returned an error",
        advice="Check its memory or disk, and read the lines before this one",
        messages=("kv-patches: the offloading ... failed",),
    ),
    OwnLine(
        "A reset has left the offloaded KV in place",
        cause="Before vLLM 0.24, OffloadingConnector cannot empty its tiers",
        advice="After a change of weights, restart the server and empty its tiers",
        messages=("OffloadingConnector's tiers cannot be reset",),
    ),
)

_OMNI = (
    OwnLine(
        "A stage could not get a payload, so its request fails",
        cause="The sender is gone or cut off, the payload has expired, or its metadata is "
        "wrong. The line says which",
        advice="Read the sending stage's log for the same time, and pass its handle on unchanged and once",
        messages=(
            "kv-patches: get(...) failed on its metadata",
            "kv-patches: could not read the segment",
            "kv-patches: a sender cannot be asked for its payloads",
            "kv-patches: fetching ... from ... failed",
            "kv-patches: refused a pull of ",
        ),
    ),
    OwnLine(
        "Payloads that nobody will read stay in memory",
        cause="Their sender could not be told to free them, or failed to",
        advice="Check that the sending stage is alive, and watch its pool or /dev/shm",
        messages=(
            "kv-patches: a stage keeps the payloads of aborted",
            "kv-patches: the payloads of aborted ... stay",
            "kv-patches: the payload of ... stays until it expires",
        ),
    ),
    OwnLine(
        "A stage cannot shut out a failed write, and so loses part of its pool",
        cause="It could not start a second transfer engine, or replace one",
        advice="Restart this stage if its pool runs out, and check that Mooncake can open more ports",
        messages=(
            "bytes of the pool stay out of use",
            "kv-patches: a second transfer engine does not start",
            "kv-patches: could not replace the transfer engine",
        ),
    ),
    OwnLine(
        "A stage could not store a payload, so its request fails",
        cause="Most often the connector's pool is full",
        advice="Raise memory_pool_size, or have the next stage fetch sooner",
        messages=("kv-patches: the payload ... is lost",),
    ),
    OwnLine(
        "A standalone stage has failed requests, and goes on",
        cause="The model or the route raised the error that the traceback shows",
        advice="Check the request's codes against the model. " + _REPORT_IT,
        messages=("kv-patches: the model could not decode a batch", "kv-patches: request '...' failed"),
    ),
)

OWN_LINES = (*_START_UP, *_SCHEDULER, *_CHECKSUM, *_NIXL, *_MOONCAKE, *_ASCEND, *_STORES, *_OMNI)
