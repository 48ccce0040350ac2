"""Takes `vllm serve --omni` as far as its stages' configs, and starts nothing."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any
from unittest import mock

from vllm_omni.engine.async_omni_engine import AsyncOmniEngine
from vllm_omni.entrypoints.cli import serve


@functools.cache
def _parser() -> Any:
    # Releases that track which flags were typed have a parser of their own.
    parser = (vars(serve).get("TrackingArgumentParser") or serve.FlexibleArgumentParser)()
    serve.OmniServeCommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def parse(*words: str) -> Any:
    """The validated arguments of `vllm serve`. An unknown flag raises SystemExit."""
    arguments = _parser().parse_args(["serve", *words])
    serve.OmniServeCommand().validate(arguments)
    return arguments


def write_model(folder: Path, deploy: dict[str, Any]) -> list[str]:
    """The words of a command line for the pipeline that `deploy` names. No weights are needed."""
    config = {"model_type": "qwen3_omni_moe" if deploy["pipeline"] == "qwen3_omni_moe" else "llama"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "deploy.yaml").write_text(json.dumps(deploy))
    return [str(folder), "--omni", "--deploy-config", str(folder / "deploy.yaml")]


class _Configured(Exception):
    pass


class _StoppedEngine(AsyncOmniEngine):
    def _bootstrap_orchestrator(self, *_: Any) -> None:
        """It would start the stages."""

    def _wait_for_orchestrator_init(self, *_: Any) -> None:
        raise _Configured(self)


def configure(arguments: Any) -> Any:
    """The engine that the server would have, just before it starts its stages."""
    try:
        _StoppedEngine(**{**arguments.get_explicit_kwargs_dict(), "model": arguments.model_tag})
    except _Configured as stop:
        return stop.args[0]
    raise AssertionError("the engine did not wait for its stages")


def engine_arguments(engine: Any) -> list[dict[str, Any]]:
    """What each of its stages would be started with."""
    from vllm_omni.engine import stage_init_utils, stage_runtime

    # Only an accelerator's platform names a worker.
    with mock.patch.object(stage_init_utils, "resolve_worker_cls"):
        return [
            stage_runtime.build_engine_args_dict_from_omni_stage_config(each, engine.model)
            if dataclasses.is_dataclass(each)
            else stage_runtime.build_engine_args_dict(each, engine.model)
            for each in engine.stage_configs
        ]
