"""Weights updates, and the faults that strike in them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from stepring import StepringError
from tests.chaos.errors import Broken
from tests.chaos.workload import WEIGHTS

# Where a worker can be: reading headers while it serves, around its load, and past the commit.
STAGES = "check", "update", "updated", "settle"


@contextmanager
def updating(instance, may_fail=True):
    """Gives the master's call to the other weights. Afterwards every daemon serves the same."""
    (new,) = set(WEIGHTS) - {old := instance.weights}
    instance.note(f"an update from {old} to {new}")
    instance.load.allow(new)
    with _in_background(instance, instance.master, new) as call:
        yield call
    if error := call.exception():
        instance.note(f"it failed: {error}")
        if not (may_fail and isinstance(error, StepringError)):
            raise Broken(f"an undisturbed update failed: {error!r}")
    else:
        instance.weights = new
        instance.fingerprints.setdefault(new, call.result().model.weights_fingerprint)
    instance.wait_ready()
    served = instance.wait_until(lambda: instance.status().info.model.weights_fingerprint, "status")
    if served != instance.fingerprints[instance.weights]:
        raise Broken(f"the update {'failed' if error else 'succeeded'}, yet it serves {served}")
    if instance.prefill and not error:
        with _in_background(instance, instance.prefill, new) as call:
            pass
        call.result()
    instance.load.weights = {instance.weights}


@contextmanager
def _in_background(instance, daemon, name):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(daemon.client.update_weights, name, timeout=2 * instance.patience)
        yield call
        instance.wait_until(call.done, "the update to end")


def update(instance, random=None):
    with updating(instance, may_fail=False):
        pass


def break_worker_in_update(order, instance, random):
    stage = random.choice(STAGES)
    instance.note(f"{order} at {stage}")
    link = instance.mailbox.post(order, stage, random.choice(instance.status().workers).pid)
    with updating(instance) as call:
        instance.wait_until(lambda: call.done() or not link.is_symlink(), f"a worker at {stage}")
    link.unlink(missing_ok=True)


def kill_in_update(victim, instance, random):
    """`victim` is a daemon's place, or None for the scheduler. A worker waits at some stage."""
    instance.note(f"at {(stage := random.choice(STAGES))}")
    gate = instance.mailbox.close_gate()
    link = instance.mailbox.post("wait", stage)
    with updating(instance) as call:
        instance.wait_until(lambda: call.done() or not link.is_symlink(), f"a worker at {stage}")
        link.unlink(missing_ok=True)
        if victim is None:
            instance.load.kill()
            instance.load.start()
        else:
            instance.kill(instance.daemons[victim])
            if stage == "settle" and instance.master.is_dead and instance.layout.has_slave:
                # It may have taken an update of which the operator never heard.
                instance.kill(instance.daemons[1])
            instance.start_the_dead()
        gate.unlink()
