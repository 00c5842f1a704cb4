"""Says which ranks are late, and finds out what those that missed a deadline are doing."""

import asyncio
from itertools import groupby

from executor.dispatch.lane import CallError
from executor.dispatch.mesh import Mesh
from executor.dispatch.meshes import Meshes
from executor.lifecycle import Lifecycle
from executor.logs import log
from stepring.v1.executor_pb2 import RankReport, RunRequest
from stepring.v1.worker_pb2 import Call, Nothing, Round

TIMEOUT = 5.0
STRAGGLER_SECONDS = 1.0
OTHER_CALLS = {
    "fetch": "a KV pull",
    "probe": "a health probe",
    "change_loras": "a change of LoRA adapters",
    "count_lora_users": "a count of a LoRA adapter's users",
}


async def diagnose(mesh: Mesh, error: CallError, call: Call, role: str) -> list[RankReport]:
    due = "; ".join(
        "a pass from the edge" if role == "cloud" else _describe(mesh, each)
        for each in call.run.requests
    )
    due = due or OTHER_CALLS.get(call.WhichOneof("body") or "", "a call")
    outcomes = await mesh.process.poll(Call(diagnose=Nothing()), TIMEOUT)
    reports = []
    for rank, outcome in sorted(outcomes.items()):
        if isinstance(outcome, CallError):
            report = RankReport(activity=f"out of sight ({outcome})")
        else:
            report = outcome.report
        report.rank = rank
        report.last_step = f"{'has not finished' if rank in error.ranks else 'has finished'} {due}"
        message = f"the worker is {report.activity}, and {report.last_step}"
        log.warning(message, rank=rank, stack=report.stack)
        reports.append(report)
    return reports


async def name_stragglers(meshes: Meshes, lifecycle: Lifecycle, stage: str) -> None:
    """Keeps saying which ranks the start waits for, once others have answered."""
    everyone = [each for mesh in meshes for each in mesh.rank_infos]
    while True:
        await asyncio.sleep(STRAGGLER_SECONDS)
        late = [everyone[rank] for mesh in meshes for rank in mesh.steps.awaited]
        if 0 < len(late) < len(everyone):
            names = (
                f"rank {', '.join(str(each.rank) for each in same)} on node {node}"
                for node, same in groupby(late, key=lambda each: each.node)
            )
            lifecycle.progress(f"{stage}; waiting for {' and '.join(names)}")


def _describe(mesh: Mesh, request: Round.Request) -> str:
    run = RunRequest.FromString(request.body)
    name = f"request {run.id} of DP group {mesh.dp_groups[request.group]}, epoch {request.epoch}"
    if not run.HasField("step"):
        return f"{name} ({'a lease' if request.HasField('locks') else 'a cleanup'})"
    rows = len(run.step.sequence_ids)
    return f"{name} (rows: {rows}, tokens: {sum(run.step.token_counts) or rows})"
