"""Jobs and their answers as messages, and back. Pure functions."""

from dataclasses import fields
from typing import Literal, cast

import grpc

from stepring import Handover, Output, Sampling, StepringError
from stepring.gateway.names import ModelCard
from stepring.gateway.routing import Job
from stepring.v1 import scheduling_pb2 as wire

_CODES = {code.value[0]: code for code in grpc.StatusCode}


def write_job(job: Job) -> wire.Job:
    return wire.Job(
        name=job.model.name,
        base=job.model.base,
        identity=job.model.identity,
        origin=job.model.origin,
        prompt=job.prompt,
        sampling=job.sampling,
        ignore_eos=job.ignore_eos,
        cache_salt=job.cache_salt,
        generated=job.generated,
        weights=job.weights,
        request_id=job.request_id,
        images=job.images,
    )


def read_job(job: wire.Job) -> Job:
    """Its card has only what tells which model it is for. It holds on to nothing of the message."""
    (sampling := Sampling()).CopyFrom(job.sampling)
    card = ModelCard(job.name, job.base, 0, 0, job.identity, 0, origin=job.origin)
    return Job(
        card,
        job.prompt[:],
        sampling,
        ignore_eos=job.ignore_eos,
        cache_salt=job.cache_salt,
        generated=tuple(job.generated),
        weights=job.weights,
        request_id=job.request_id,
        images=tuple(job.images),
    )


def write_output(output: Output) -> wire.Output:
    return wire.Output(**{each.name: getattr(output, each.name) for each in fields(output)})


def read_output(output: wire.Output) -> Output:
    return Output(
        output.token_ids[:],
        output.logprobs[:],
        cast(Literal["stop", "length"] | None, output.finish_reason or None),
        output.weights_fingerprint,
        output.prompt_logprobs or (),
        output.image_tokens,
    )


def write_handover(handover: Handover) -> wire.Handover:
    return wire.Handover(**{each.name: getattr(handover, each.name) for each in fields(handover)})


def read_handover(handover: wire.Handover) -> Handover:
    return Handover(
        failure=handover.failure if handover.HasField("failure") else None,
        peer=handover.peer,
        handle=handover.handle,
        token_ids=handover.token_ids[:],
        logprobs=handover.logprobs[:],
        asked=handover.asked,
        request_id=handover.request_id,
        weights_fingerprint=handover.weights_fingerprint,
        prompt_logprobs=handover.prompt_logprobs or (),
    )


def write_error(error: StepringError) -> wire.Failure:
    return wire.Failure(code=error.code.value[0], message=str(error), field=error.field)


def read_error(failure: wire.Failure) -> StepringError:
    return StepringError(_CODES[failure.code], failure.message, failure.field)
