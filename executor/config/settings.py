"""The settings of `serve`. Each is a flag, a TOML key and a STEPRING_* variable."""

import json
from collections.abc import Iterator, Set
from dataclasses import fields
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    model_validator,
)

from executor.address import Address
from executor.config.lora_modules import parse as parse_lora_modules
from executor.config.topology import MAX_SIZE, MAX_WORKERS_ON_A_NODE, Layout
from stepring import StepringError, Tls
from stepring.channel import DEFAULT_ADDRESS

INT32_MAX = 2**31 - 1
MAX_STEP_SEQUENCES = 2048
MAX_DRAFT_TOKENS = 16
MAX_LORAS, MAX_LORA_RANK, SPARE_LORAS = 256, 512, 4
# Settings in which the spaces and line breaks at the ends count.
VERBATIM = ("early_stopping_text",)


def split_commas(value: object) -> object:
    """A list may also be written as "1, 2," or, with one item, as that item."""
    if isinstance(value, str):
        return value.strip().removesuffix(",").split(",")
    return [value] if isinstance(value, int) else value


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _known_backend(name: str) -> str:
    if name not in ("torch", "vllm") and ":" not in name:
        raise ValueError("must be 'torch' or 'vllm'")
    return name


def _valid_address(text: str) -> str:
    Address.parse(text)
    return text


Count = Annotated[int, Field(ge=1, le=INT32_MAX), BeforeValidator(not_boolean)]
Index = Annotated[int, Field(ge=0, le=INT32_MAX), BeforeValidator(not_boolean)]
Seconds = Annotated[float, Field(gt=0, le=1e6), BeforeValidator(not_boolean)]
Size = Annotated[Count, Field(le=MAX_SIZE)]
Gibibytes = Annotated[float, Field(ge=0, le=2**20), BeforeValidator(not_boolean)]
AddressText = Annotated[str, AfterValidator(_valid_address)]
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False, max_length=1024)]
DeviceIds = Annotated[tuple[Index, ...], Field(min_length=1), BeforeValidator(split_commas)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True
    )

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder")
    revision: str | None = Field(
        None, min_length=1, description="a hub model's branch, tag or commit; by default main"
    )
    model_name: str | None = Field(None, description="its name for schedulers; by default --model")
    chat_template: str | None = Field(
        None, min_length=1, description="a Jinja file to use in place of the model's templates"
    )
    listen: AddressText = Field(DEFAULT_ADDRESS, description="host:port or unix:PATH")
    metrics_listen: AddressText | None = Field(
        None, description="host:port or unix:PATH for Prometheus; by default no metrics"
    )
    tls_cert: str | None = Field(None, description="this node's PEM certificate, for mutual TLS")
    tls_key: str | None = Field(None, description="the PEM key of --tls-cert")
    tls_ca: str | None = Field(None, description="the PEM certificate of the CA that signs peers")
    insecure: bool = Field(
        False, description="allow an address other than loopback, with no authentication"
    )

    role: Literal["standard", "prefill", "decode", "edge", "cloud"] = Field(
        "standard", description="standard, prefill or decode, or a layerwise edge or cloud"
    )

    cloud: AddressText | None = Field(None, description="the cloud's --listen, for an edge")
    first_layers: Count = Field(1, description="layers that an edge runs before the cloud's")
    last_layers: Count = Field(1, description="layers that an edge runs after the cloud's")
    overlapping_steps: Annotated[Count, Field(le=8)] = Field(
        2, description="independent steps that an edge has under way at once"
    )

    backend: Annotated[str, AfterValidator(_known_backend)] | None = Field(
        None, description="torch or vllm; by default vllm on an accelerator, if it is installed"
    )
    backend_options: Annotated[dict[str, JsonValue], BeforeValidator(_parse_json)] = Field(
        {}, description="vLLM's own engine arguments, as a JSON object or a TOML table"
    )
    device: Literal["cpu", "cuda", "npu"] | None = Field(
        None, description="cpu, cuda or npu; by default the accelerator that is there, else cpu"
    )
    device_ids: DeviceIds | None = Field(
        None, description="one for each of this node's workers, such as 2,3; by default from 0"
    )
    bind_cpus: bool = Field(True, description="pin each worker to cores near its device")
    keep_memory: bool = Field(
        True, description="hold the weights and KV in memory that outlives a worker"
    )
    overlap: bool | None = Field(
        None,
        description="prepare the next pass while the device runs this one; by default on an "
        "accelerator",
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None,
        description="float32, bfloat16 or float16; by default float32 on cpu, else the model's",
    )

    tp: Size = Field(1, description="tensor parallel size")
    dp: Size = Field(1, description="data parallel size: groups that each take their own steps")
    pp: Size = Field(1, description="pipeline parallel size: stages that each run some layers")
    cp: Size = Field(1, description="context parallel size")
    sp: Size = Field(1, description="sequence parallel size: 1, or --tp to spread KV by token")
    ep: Size | None = Field(
        None, description="expert parallel size; by default all ranks, or what --etp leaves"
    )
    etp: Size | None = Field(
        None, description="ranks that share each expert; by default what --ep leaves"
    )

    nodes: Annotated[Count, Field(le=256)] = Field(1, description="how many nodes run the model")
    node_rank: Index = Field(0, description="which of them this is; 0 is the master")
    master: AddressText | None = Field(None, description="the master's --listen, for a slave")
    rank_table: str | None = Field(
        None,
        description="MindIE's rank table, for the nodes and devices; by default RANK_TABLE_FILE",
    )
    rendezvous_port: Annotated[Count, Field(le=65535)] | None = Field(
        None, description="where ranks on different nodes meet; by default any free port"
    )

    block_size: Annotated[Count, Field(le=4096)] | None = Field(
        None, description="tokens in a KV block; by default the backend's choice"
    )
    kv_blocks: Count | None = Field(
        None, description="KV blocks on each device; by default as many as fit"
    )
    kv_gib: Annotated[Gibibytes, Field(gt=0)] | None = Field(
        None, description="GiB of KV on each device, instead of --kv-blocks"
    )
    memory_fraction: Annotated[float, Field(gt=0, le=1), BeforeValidator(not_boolean)] | None = (
        Field(
            None,
            description="share of memory to use; by default 0.9 of a device, or half of free RAM",
        )
    )
    swap_gib: Gibibytes = Field(0, description="GiB of host memory for each worker's swap space")

    kv_transport: Literal["grpc", "mooncake"] = Field(
        "grpc", description="grpc or mooncake: what carries KV from prefill to decode"
    )
    mooncake_protocol: Literal["tcp", "rdma", "ascend"] | None = Field(
        None, description="tcp, rdma or ascend; by default tcp, unless the build has only ascend"
    )
    kv_host: str | None = Field(
        None, description="where this node's workers serve KV; by default the node's own address"
    )
    kv_port: Annotated[Count, Field(le=65535 - MAX_WORKERS_ON_A_NODE)] | None = Field(
        None, description="the first worker's port for that, and the others follow; by default any"
    )
    kv_link_timeout: Seconds = Field(
        120, description="seconds that a link waits for its peer before it counts as failed"
    )
    kv_pull_timeout: Seconds = Field(60, description="seconds for a pull, once its turn has come")
    kv_lease_timeout: Annotated[Seconds, Field(le=86400)] = Field(
        120, description="seconds for which exported blocks wait to be pulled"
    )

    max_model_len: Count | None = Field(
        None, description="most tokens in a sequence; by default the model's limit"
    )
    max_step_tokens: Count = Field(2048, description="most tokens computed in one step")
    max_step_sequences: Annotated[Count, Field(le=MAX_STEP_SEQUENCES)] = Field(
        256, description="most sequences in one step"
    )

    speculate: Literal["off", "ngram", "mtp", "eagle", "draft"] | None = Field(
        None, description="off, ngram, mtp, eagle or draft; by default ngram on some CPUs, else off"
    )
    draft_model: str | None = Field(
        None, min_length=1, description="the folder of the model for --speculate eagle or draft"
    )
    draft_tokens: Annotated[Count, Field(le=MAX_DRAFT_TOKENS)] | None = Field(
        None, description="most tokens guessed for a sequence in one pass; by default 1 to 15"
    )

    lora_modules: Annotated[dict[str, str], BeforeValidator(parse_lora_modules)] = Field(
        {}, description="LoRA adapters to load at the start, each as NAME=FOLDER"
    )
    max_images: Annotated[Index, Field(le=256)] | None = Field(
        None,
        description="images in a prompt; by default 16 if the model takes them, and 0 is text only",
    )

    max_loras: Annotated[Index, Field(le=MAX_LORAS)] | None = Field(
        None,
        description="LoRA adapters loaded at once; by default 4 more than --lora-modules, or 0 on "
        "the vllm backend without those",
    )
    max_lora_rank: Annotated[Count, Field(le=MAX_LORA_RANK)] = Field(
        64, description="the highest rank of a LoRA adapter"
    )
    lora_timeout: Seconds = Field(120, description="seconds for the ranks to read a LoRA adapter")

    thinking_start: str | None = Field(
        None, description="the token that starts thinking; by default <think>, if the model has it"
    )
    thinking_stop: str | None = Field(None, description="the token that stops thinking")
    early_stopping_text: Verbatim | None = Field(
        None, description="what is forced in when a thinking budget ends; by default one sentence"
    )

    step_timeout: Seconds = Field(300, description="seconds for a step, once its turn has come")
    freeze_timeout: Seconds = Field(
        8, description="seconds that a worker may show no sign of life, before it is replaced"
    )
    fault_grace: Seconds = Field(
        10, description="seconds for a worker to come back after a fault, before it is replaced"
    )
    on_fault: Literal["recover", "pause", "exit"] = Field(
        "recover", description="recover, pause to wait for recovery commands, or exit"
    )
    max_recoveries: Count = Field(
        10, description="recoveries in a row with no successful step between; then a crash loop"
    )
    load_timeout: Seconds = Field(
        3600, description="seconds for each stage of start-up: download, join, load, warm-up"
    )
    drain_timeout: Seconds = Field(30, description="seconds for schedulers to finish on SIGTERM")
    keepalive: Annotated[Seconds, Field(ge=1)] = Field(
        10, description="seconds between pings to a scheduler or node, and for it to answer one"
    )

    weights_dir: str | None = Field(
        None,
        min_length=1,
        description="the folder under which new weights may lie; it turns `stepring weights` on",
    )
    profile_dir: str | None = Field(
        None, description="the folder for this node's traces; it turns `stepring profile` on"
    )
    stage_id: Index = Field(0, description="this instance's place in a pipeline; names its traces")
    profile_timeout: Seconds = Field(
        600, description="seconds for a rank to start its profiler, or to write its trace"
    )

    log_format: Literal["text", "json"] | None = Field(
        None, description="text or json; by default text on a terminal, else json"
    )
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(_lower_case)
    ] = Field("info", description="debug, info, warning or error: the least that is logged")

    @property
    def address(self) -> Address:
        return Address.parse(self.listen)

    @property
    def tls(self) -> Tls | None:
        return Tls.from_paths(self.tls_cert, self.tls_key, self.tls_ca)

    @property
    def is_layerwise(self) -> bool:
        return self.role in ("edge", "cloud")

    @property
    def lora_slots(self) -> int | None:
        """None leaves it to the backend."""
        if self.max_loras is None and self.lora_modules:
            return min(len(self.lora_modules) + SPARE_LORAS, MAX_LORAS)
        return self.max_loras

    @property
    def layout(self) -> Layout:
        return Layout(**{field.name: getattr(self, field.name) for field in fields(Layout)})

    def conflicts(self, unknown: Set[str] = frozenset()) -> Iterator[str]:
        """What is wrong between settings. A rule that needs an `unknown` one is left out."""
        if not unknown & {"insecure", "tls_cert", "tls_key", "tls_ca"}:
            yield from self._open_doors()
        if not unknown & {"nodes", "node_rank", "master"}:
            yield from self._node_problems()
        if self.kv_transport == "mooncake" and not unknown & {"insecure", "listen", "kv_host"}:
            yield from self._mooncake_problems()
        if not unknown & {"role", "cloud", "node_rank"}:
            yield from self._cloud_problems()
        if not unknown & {"speculate", "draft_model"}:
            yield from self._speculation_problems()
        if self.weights_dir and self.is_layerwise:
            yield f"weights_dir: --role {self.role} has only some layers, and takes no update"
        if self.pp > 1 and self.is_layerwise:
            yield f"pp: --role {self.role} splits the layers in its own way; use --pp 1"
        if self.max_loras and self.is_layerwise:
            yield f"max_loras: --role {self.role} does not support LoRA"
        if self.lora_modules:
            yield from self._adapter_problems()
        for key in ("metrics_listen", "cloud"):
            if (
                getattr(self, key) == self.listen
                and "listen" not in unknown
                and not self.listen.endswith(":0")
            ):
                yield f"{key}: {self.listen} is this daemon's own --listen; choose another address"
        if self.kv_blocks and self.kv_gib:
            yield "kv_blocks and kv_gib both size the KV cache; set only one"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if problems := list(self.conflicts()):
            raise ValueError("\n".join(problems))
        return self

    def _open_doors(self) -> Iterator[str]:
        try:
            if self.tls or self.insecure:
                return
        except StepringError as error:
            yield str(error)
            return
        remedy = "set --tls-cert, --tls-key and --tls-ca, or --insecure on a trusted network"
        if not self.address.is_local:
            yield (
                f"listen: {self.listen} can be reached from other machines, and stepring would "
                f"serve anyone there; use a loopback address or a Unix socket, or {remedy}"
            )
        if self.metrics_listen and not Address.parse(self.metrics_listen).is_local:
            yield (
                f"metrics_listen: {self.metrics_listen} can be reached from other machines; use a "
                f"loopback address, or {remedy}"
            )
        if self.node_rank and self.master and not Address.parse(self.master).is_local:
            yield f"master: this node would obey anyone who answers at {self.master}; {remedy}"
        if self.cloud and not Address.parse(self.cloud).is_local:
            yield f"cloud: hidden states would go to anyone who answers at {self.cloud}; {remedy}"
        if self.kv_host and not Address(self.kv_host).is_local:
            yield f"kv_host: workers would serve KV to anyone at {self.kv_host}; {remedy}"

    def _mooncake_problems(self) -> Iterator[str]:
        if not self.insecure:
            yield (
                "kv_transport: Mooncake listens on every interface with no authentication, even "
                "beside TLS; set --insecure if this node's networks are trusted"
            )
        if not self.node_rank and (self.kv_host or self.address.host) in ("0.0.0.0", "::"):
            yield "kv_transport: Mooncake needs this node's address for its peers; set --kv-host"

    def _cloud_problems(self) -> Iterator[str]:
        if self.role == "edge" and not (self.cloud or self.node_rank):
            yield "role: an edge needs a cloud; set --cloud to the cloud's --listen"
        if self.overlap and self.is_layerwise:
            yield f"overlap: a layerwise {self.role} overlaps steps in its own way; leave it unset"
        if self.cloud and not self.is_layerwise:
            yield f"cloud: only an edge has a cloud, and the role is {self.role}; set --role edge"

    def _speculation_problems(self) -> Iterator[str]:
        if self.speculate not in (None, "off") and self.is_layerwise:
            yield f"speculate: --role {self.role} does not support speculation"
        if self.speculate not in (None, "off") and self.pp > 1:
            yield f"speculate: --pp {self.pp} does not support speculation; use --speculate off"
        if self.speculate in ("eagle", "draft") and not self.draft_model:
            yield f"speculate: {self.speculate} needs a model; set --draft-model to its folder"
        if self.draft_model and self.speculate not in ("eagle", "draft", "off"):
            yield "draft_model: only --speculate eagle and --speculate draft take a model"

    def _adapter_problems(self) -> Iterator[str]:
        if self.is_layerwise:
            yield f"lora_modules: --role {self.role} does not support LoRA"
        if (count := len(self.lora_modules)) > (slots := self.lora_slots or 0):
            yield f"lora_modules: there are {count}, but --max-loras is {slots}; raise it"
        if (name := self.model_name or self.model) in self.lora_modules:
            yield f"lora_modules: {name!r} is the model's own name; choose another"

    def _node_problems(self) -> Iterator[str]:
        if self.node_rank >= self.nodes:
            yield f"node_rank: {self.node_rank} must be below --nodes, which is {self.nodes}"
        if self.node_rank and not self.master:
            yield f"node {self.node_rank} is a slave; set --master to the master's --listen"
