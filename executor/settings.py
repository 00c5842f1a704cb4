"""The settings of `serve`. Each is a flag, a TOML key and a STEPRING_* variable."""

import json
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

from executor.address import Address
from stepring.channel import DEFAULT_ADDRESS

INT32_MAX = 2**31 - 1


def _split_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _known_backend(name: str) -> str:
    if name not in ("torch", "vllm") and ":" not in name:
        raise ValueError("must be 'torch' or 'vllm'")
    return name


def _valid_address(text: str) -> str:
    Address.parse(text)
    return text


Count = Annotated[int, Field(ge=1, le=INT32_MAX), BeforeValidator(_not_boolean)]
Seconds = Annotated[float, Field(gt=0, le=1e6), BeforeValidator(_not_boolean)]
DeviceIds = Annotated[
    tuple[Annotated[int, Field(ge=0, le=INT32_MAX)], ...], BeforeValidator(_split_commas)
]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True
    )

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder")
    listen: Annotated[str, AfterValidator(_valid_address)] = Field(
        DEFAULT_ADDRESS, description="host:port or unix:PATH"
    )
    insecure: bool = Field(
        False, description="allow an address other than loopback, with no authentication"
    )

    backend: Annotated[str, AfterValidator(_known_backend)] | None = Field(
        None, description="torch or vllm; by default vllm on an NPU with vllm-ascend, else torch"
    )
    backend_options: Annotated[dict[str, JsonValue], BeforeValidator(_parse_json)] = Field(
        {}, description="vLLM's own engine arguments, as a JSON object or a TOML table"
    )
    device: Literal["cpu", "cuda", "npu"] | None = Field(
        None, description="cpu, cuda or npu; by default the accelerator that is there, else cpu"
    )
    device_ids: DeviceIds | None = Field(
        None, description="one for each worker, such as 2,3; by default from 0"
    )
    bind_cpus: bool = Field(True, description="pin each worker to cores near its device")
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None,
        description="float32, bfloat16 or float16; by default float32 on cpu, else the model's",
    )
    tp: Annotated[Count, Field(le=64)] = Field(1, description="tensor parallel size")

    block_size: Annotated[Count, Field(le=4096)] | None = Field(
        None, description="tokens in a KV block; by default the backend's choice"
    )
    kv_blocks: Count | None = Field(
        None, description="KV blocks on each device; by default as many as fit"
    )
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None,
        description="share of memory to use; by default 0.9 of a device, or half of free RAM",
    )
    swap_gib: Annotated[float, Field(ge=0, le=2**20), BeforeValidator(_not_boolean)] = Field(
        0, description="GiB of host memory for each worker's swapped blocks"
    )

    max_model_len: Count | None = Field(
        None, description="most tokens in a sequence; by default the model's limit"
    )
    max_step_tokens: Count = Field(2048, description="most tokens computed in one step")
    max_step_sequences: Annotated[Count, Field(le=2048)] = Field(
        256, description="most sequences in one step"
    )

    step_timeout: Seconds = Field(300, description="seconds for a step, once its turn has come")
    fault_grace: Seconds = Field(
        30, description="seconds for workers to come back after a failed step, before exit 1"
    )
    load_timeout: Seconds = Field(
        3600, description="seconds for each stage of start-up: download, load, warm-up"
    )
    drain_timeout: Seconds = Field(30, description="seconds for schedulers to finish on SIGTERM")
    keepalive: Annotated[Seconds, Field(ge=1)] = Field(
        10, description="seconds between pings to a scheduler, and for it to answer one"
    )

    log_format: Literal["text", "json"] | None = Field(
        None, description="text or json; by default text on a terminal, else json"
    )

    @property
    def address(self) -> Address:
        return Address.parse(self.listen)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        problems = []
        if not (self.address.is_local or self.insecure):
            problems.append(
                f"listen: {self.listen} can be reached from other machines, and stepring would "
                "serve anyone there; use a loopback address or a Unix socket, or set --insecure"
            )
        if (ids := self.device_ids) is not None and not len(set(ids)) == len(ids) == self.tp:
            problems.append(
                f"device_ids: {list(ids)} must name one device for each of the {self.tp} "
                "workers that --tp asks for, and none twice"
            )
        if problems:
            raise ValueError("\n".join(problems))
        return self
