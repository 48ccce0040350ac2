"""The bodies of `POST /v1/stage/run`, and the handle."""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictInt,
    field_validator,
    model_validator,
)
from vllm_omni.entrypoints.openai.protocol.audio import OpenAICreateSpeechRequest

from kv_patches.omni.standalone import codes, signatures
from kv_patches.omni.standalone.sampling import StageSampling

MAX_HANDLE_BYTES = 64 * 1024
REQUEST_ID = r"^[!-~](?:[ -~]{0,254}[!-~])?$"
"""Printable ASCII, since the id goes into an HTTP header."""

_CLONING = (
    "ref_audio",
    "ref_audio_2",
    "ref_audio_codes",
    "ref_text",
    "references",
    "speaker_embedding",
    "x_vector_only_mode",
)
NO_CLONING = "voice cloning and in-context voices are not supported on standalone stages"


class StageError(Exception):
    """The request fails with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Format = Annotated[Literal["wav", "pcm", "flac", "mp3", "opus"], _Word]
Speed = Annotated[float, Field(strict=True, ge=0.25, le=4)]
SampleRate = Annotated[StrictInt, Field(ge=8000, le=48000)]
Count = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Codes = Annotated[
    list[int], PlainValidator(codes.flatten, json_schema_input_type=list[list[int]] | list[int])
]


class PassedOn(BaseModel):
    """The options that a stage passes on for the later ones. A later stage's own body overrides them."""

    response_format: Format | None = Field(default=None, description="wav by default")
    speed: Speed | None = Field(default=None, description="1 by default")
    sample_rate: SampleRate | None = Field(default=None, description="From vllm-omni 0.29")
    sampling_params_list: list[StageSampling | None] | None = Field(default=None, description="By stage")


class Handle(BaseModel):
    """Where a payload waits, and what the next stage needs besides. Pass it on as it came.

    Other keys are dropped, so that none reaches the connector.
    """

    source_host: str = Field(pattern=r"^[0-9A-Za-z._:-]{1,253}$")
    source_port: StrictInt = Field(ge=1, le=65535)
    remote_request_id: str = Field(min_length=1, max_length=1024)
    remote_stage_id: StrictInt | None = None
    prompt: list[tuple[Annotated[StrictInt, Field(ge=0)], Count]] = Field(
        [(0, 1)], min_length=1, description="The placeholder prompt, as runs of [token, count]"
    )
    additional_information: dict[str, Any] = {}
    signature: str | None = Field(None, pattern=r"^[!-~]{1,256}$", description="Of the two fields above")
    options: PassedOn = PassedOn()

    @model_validator(mode="before")
    @classmethod
    def _is_small(cls, data: Any) -> Any:
        if len(json.dumps(data, separators=(",", ":"))) > MAX_HANDLE_BYTES:
            raise ValueError(f"a handle has at most {MAX_HANDLE_BYTES:,} bytes")
        return data

    def digest(self) -> str:
        return signatures.digest(self.model_dump(mode="json", include={"prompt", "additional_information"}))

    def is_only_an_address(self) -> bool:
        return self.prompt == [(0, 1)] and not self.additional_information

    def as_sent(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class StageOutput(BaseModel):
    """A stage's output inline: {"codes": {"audio": [[1, 2], [3, 4]]}}."""

    codes: Codes = Field(validation_alias=AliasChoices(AliasPath("codes", "audio"), "codes.audio"))
    checksum: str | None = Field(None, description="Of the codes, if their vocoder's codebook is not known")
    options: PassedOn = PassedOn()

    @model_validator(mode="before")
    @classmethod
    def _has_no_reference(cls, data: Any) -> Any:
        for group, key in (("codes", "ref"), ("meta", "ref_code_len"), ("meta", "left_context_size")):
            if isinstance(data, dict):
                nested = data.get(group)
                if data.get(f"{group}.{key}") or (isinstance(nested, dict) and nested.get(key)):
                    raise ValueError(f"{NO_CLONING} ({group}.{key})")
        return data


class RunOptions(PassedOn):
    request_id: str | None = Field(None, pattern=REQUEST_ID)
    max_tokens: Count | None = Field(None, description="By default the deploy config's, or else 65,536")
    output_mode: Annotated[Literal["final", "intermediate"], _Word] | None = None
    stream: bool | None = Field(False, description="Not supported")

    @model_validator(mode="before")
    @classmethod
    def _can_be_honoured(cls, data: dict[str, Any]) -> dict[str, Any]:
        cloning = [name for name in _CLONING if data.get(name)]
        if cloning or data.get("task_type") == "Base":
            raise ValueError(f"{NO_CLONING} ({cloning[0] if cloning else 'task_type'})")
        for name in ("stream", "stream_format", "word_timestamps"):
            if data.get(name):
                raise ValueError(f"{name} is not supported: a stage answers with its whole output")
        return data


class DownstreamRequest(RunOptions):
    """The body for any stage but the first: the previous stage's reply. A handle wins over inline codes."""

    kv_transfer_params: Handle | None = None
    stage_output: StageOutput | None = None

    @model_validator(mode="before")
    @classmethod
    def _prefers_the_handle(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data if data.get("kv_transfer_params") is None else {**data, "stage_output": None}


class EntryRequest(RunOptions, OpenAICreateSpeechRequest):
    """The body for the first stage: a speech request."""

    max_new_tokens: Count | None = None

    @field_validator("input")
    @classmethod
    def _is_not_blank(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("the text is empty")
        return text


class IntermediateReply(BaseModel):
    """The reply of any stage but the last. Post it to the next stage."""

    request_id: str
    stage_output: dict[str, Any]
    finished: bool = True
    kv_transfer_params: dict[str, Any] | None = None


class ErrorReply(BaseModel):
    error: str
    request_id: str
