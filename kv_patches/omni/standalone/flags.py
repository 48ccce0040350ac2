"""`--standalone` and `--allowed-senders`."""

import argparse
import ast
from collections.abc import Callable
from typing import Any

from kv_patches.omni.standalone import releases
from kv_patches.omni.standalone.senders import AllowedSenders
from kv_patches.runtime import Inner, activity
from kv_patches.runtime.build import Build

STANDALONE = "--standalone"
ALLOWED_SENDERS = "--allowed-senders"


def are_taken(build: Build) -> bool:
    """Whether the build has these flags already. Adding one twice would stop every server."""
    command = build.source.find(releases.COMMAND)
    constants = (node for node in ast.walk(command) if isinstance(node, ast.Constant)) if command else ()
    return any(node.value in (STANDALONE, ALLOWED_SENDERS) for node in constants)


def add(inner: Inner[argparse._ArgumentGroup], _parser: object) -> argparse._ArgumentGroup:
    group = inner()
    if group.title == "OmniConfig":
        # With no defaults, an ordinary server's arguments are just what they are on stock.
        group.add_argument(
            STANDALONE,
            action="store_true",
            default=argparse.SUPPRESS,
            help="Run only the stage that --stage-id names, as a server with POST /v1/stage/run.",
        )
        group.add_argument(
            ALLOWED_SENDERS,
            action="extend",
            nargs="+",
            default=argparse.SUPPRESS,
            metavar="HOST_OR_CIDR",
            help="Where a standalone stage may fetch payloads from, besides loopback and the hosts "
            "in the deploy config.",
        )
    return group


def validate(
    refusal: Callable[[], str | None], inner: Inner[None], _command: object, args: argparse.Namespace
) -> None:
    given = dict(vars(args))
    if not given.get("standalone"):
        if "allowed_senders" in given:
            raise ValueError(f"{ALLOWED_SENDERS} needs {STANDALONE}")
        return inner(args)

    _check(given, refusal())
    activity.mark("omni.standalone")
    # To stock code, --stage-id asks for a head that waits for the other stages.
    stage_id, args.stage_id = args.stage_id, None
    try:
        return inner(args)
    finally:
        args.stage_id = stage_id


def _check(given: dict[str, Any], refusal: str | None) -> None:
    if given.get("headless"):
        raise ValueError(f"{STANDALONE} cannot be combined with --headless: the stage serves HTTP itself")
    if given.get("stage_id") is None:
        raise ValueError(f"{STANDALONE} needs --stage-id, to say which stage to run")
    if refusal:
        raise ValueError(refusal)
    if given["stage_id"] < 0:
        raise ValueError(f"{STANDALONE} needs a --stage-id of 0 or more, not {given['stage_id']}")
    for name in ("omni_master_address", "omni_master_port"):
        if given.get(name) is not None:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{STANDALONE} cannot be combined with {flag}: the stage has no master")
    if given.get("omni_dp_size_local") not in (None, 1):
        raise ValueError(f"{STANDALONE} cannot be combined with --omni-dp-size-local: start more servers")
    if (given.get("api_server_count") or 1) > 1:
        raise ValueError(f"{STANDALONE} cannot be combined with --api-server-count: start more servers")
    AllowedSenders.parse(given.get("allowed_senders", ()))
