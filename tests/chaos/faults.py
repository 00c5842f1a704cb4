"""The faults. Each returns once the harness has undone whatever systemd or an operator would."""

import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.chaos.instance import is_alive
from tests.chaos.leaks import FORK_SERVER, child_of
from tests.chaos.load import end
from tests.chaos.updates import break_worker_in_update, kill_in_update, update

MASTER, SLAVE, PREFILL = 0, 1, 1
SWAP_SECONDS = 5
CROWD = 8  # growing requests, which together outgrow a DP group's cache


def outage(instance, random):
    """Mostly close to the two seconds after which a silence is noticed, on either side."""
    seconds = random.uniform(0.05, 1) if random.random() < 0.2 else random.uniform(1.8, 3)
    instance.note(f"for {seconds:.2f} s")
    instance.run_for(seconds)


def send(instance, process, number):
    instance.note(f"{number.name} to {process.pid}")
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def pick_worker(instance, random):
    workers = instance.wait_until(instance.workers, "a living worker")
    return workers[int(random.random() * len(workers))]


def wait_replaced(instance, worker):
    def replaced():
        pids = [[each.pid for each in status.workers] for status in instance.statuses()]
        return all(each and worker.pid not in each for each in pids)

    instance.wait_until(replaced, f"worker {worker.pid} to be replaced")


def signal_worker(number, instance, random):
    send(instance, worker := pick_worker(instance, random), number)
    wait_replaced(instance, worker)


def pause_worker(instance, random):
    send(instance, worker := pick_worker(instance, random), signal.SIGSTOP)
    outage(instance, random)
    send(instance, worker, signal.SIGCONT)


def kill_fork_server(instance, random):
    """With a worker, whose replacement then has to wait for a new one."""
    for daemon in instance.daemons:
        send(instance, child_of(daemon.process, FORK_SERVER), signal.SIGKILL)
    signal_worker(signal.SIGKILL, instance, random)


def raise_in_worker(instance, random, orders=("raise", "raise", "spoil")):
    worker = pick_worker(instance, random)
    if instance.layout.is_queued and "spoil" in orders:
        orders = (*orders, "spoil later", "hang later")
    order, stage = random.choice(orders), random.choice(["forward", "sampled"])
    instance.note(f"{order} at {stage} in {worker.pid}")
    _order_for_a_pass(instance, worker, order, stage)


def kill_in_kv_write(instance, random):
    instance.note(f"{(worker := pick_worker(instance, random)).pid} dies in the middle of a pass")
    _order_for_a_pass(instance, worker, "tear", "forward")


def _order_for_a_pass(instance, worker, order, stage):
    link = instance.mailbox.post(order, stage, worker.pid)
    instance.wait_until(lambda: not (link.is_symlink() and is_alive(worker)), "a forward pass")


def kill_in_kv_move(instance, random):
    """In a swap or a pull, at either end."""
    order, stage = random.choice([("tear", "write"), ("tear", "write"), ("die", "read")])
    instance.note(f"{order} at {stage}")
    load = instance.load
    crowd = 0 if instance.prefill else CROWD * instance.layout.settings.get("dp", 1)
    link = instance.mailbox.post(order, stage)

    def has_moved():
        if link.is_symlink() and len(load.jobs) < crowd // 2:
            for _ in range(crowd):
                load.submit(random.choice(load.growing_requests))
        return not link.is_symlink()

    soon = time.monotonic() + SWAP_SECONDS
    instance.wait_until(lambda: has_moved() or time.monotonic() > soon, "a moment")
    if crowd and link.is_symlink():
        # With room for drafts, a request may have all its blocks early, and never be preempted.
        load.kill()
        load.start(speculate=False, depth=1, iterations=1)
    instance.wait_until(has_moved, "a swap or a pull")


def kill_daemon(node, instance, random):
    instance.kill(instance.daemons[node])
    instance.start_the_dead()


def pause_daemon(node, instance, random):
    send(instance, process := instance.daemons[node].process, signal.SIGSTOP)
    outage(instance, random)
    send(instance, process, signal.SIGCONT)


def stop_and_kill_daemon(node, instance, random):
    send(instance, instance.daemons[node].process, signal.SIGSTOP)
    outage(instance, random)
    kill_daemon(node, instance, random)


def kill_scheduler(instance, random):
    instance.note(f"SIGKILL to {instance.load.process.pid}, and a successor")
    instance.load.kill()
    instance.load.start()
    instance.run_for_tokens(1)


def pause_scheduler(instance, random):
    send(instance, instance.load.process, signal.SIGSTOP)
    outage(instance, random)
    send(instance, instance.load.process, signal.SIGCONT)


def supersede_scheduler(instance, random):
    """The successor has to get the leases while the stopped one still has its connection."""
    send(instance, stopped := instance.load.process, signal.SIGSTOP)
    try:
        instance.load.start()
        instance.run_for_tokens(1)
    finally:
        end(stopped)


def cut_link(state, instance, random):
    instance.note(f"the link is {state}")
    instance.cable.state = state
    if state == "silent":
        outage(instance, random)
    else:
        instance.run_for(random.uniform(0.1, 1))
    instance.cable.state = "up"


def clear_transfers(instance, random):
    """On both sides, and often, so that some of them meet a pull."""
    instance.load.trickles = False
    for _ in range(20):
        with suppress(StepringError):  # in the recovery from an earlier fault
            random.choice(instance.daemons).client.recover(pb.RECOVERY_COMMAND_CLEAR_TRANSFERS)
        instance.run_for(random.uniform(0, 0.03))


def strike_twice(instance, random):
    """A worker lingers in one stage of the recovery, so that the second fault finds it there."""
    openings = [each for each in OPENINGS if each.needs in instance.layout.parts]
    kinds = [kind for kind in SINGLE if kind.needs in instance.layout.parts]
    first, second = (random.choices(e, [k.weight for k in e])[0] for e in (openings, kinds))
    # A worker that is replaced has nothing to leave.
    leaves = instance.layout.backend == "torch" and not first.name.startswith("kill")
    stage = random.choice(["join", "allocate"] + ["leave"] * leaves)
    instance.note(f"{first.name}, and at {stage}: {second.name}")
    raises = second.strike is raise_in_worker
    link = instance.mailbox.post("raise" if raises else "linger", stage)
    # A start is no recovery: a worker's fault ends it with exit 1, and systemd tries again.
    instance.master_may_exit = first.name == "kill-master" and second.hits_worker
    first.strike(instance, random)
    instance.wait_until(lambda: not link.is_symlink(), f"the recovery to reach {stage}")
    if not raises:
        instance.run_for(random.uniform(0, 0.25))
        second.strike(instance, random)


def _just_kill_worker(instance, random):
    send(instance, pick_worker(instance, random), signal.SIGKILL)


@dataclass(frozen=True)
class Kind:
    name: str
    strike: Callable
    weight: int = 1
    needs: str | None = None  # one of a layout's parts
    may_pass: bool = False  # it can be over before a deadline, and then ends no epoch

    @property
    def hits_worker(self):
        return "worker" in self.name or self.name in ("raise", "kill-fork-server")


SINGLE = (
    Kind("kill-worker", partial(signal_worker, signal.SIGKILL), weight=3),
    Kind("stop-worker", partial(signal_worker, signal.SIGSTOP), weight=2),
    Kind("stop-worker-continue", pause_worker, may_pass=True),
    Kind("raise", raise_in_worker, weight=3),
    # The next one imports its backend by itself, and the next `vllm serve` all of vLLM.
    Kind("kill-fork-server", kill_fork_server, needs="torch"),
    Kind("kill-scheduler", kill_scheduler, weight=2, needs="reference"),
    Kind("stop-scheduler-continue", pause_scheduler, may_pass=True),
    Kind("stop-scheduler-replace", supersede_scheduler, needs="reference"),
    Kind("kill-master", partial(kill_daemon, MASTER)),
    Kind("stop-master-continue", partial(pause_daemon, MASTER), may_pass=True),
    Kind("stop-master-restart", partial(stop_and_kill_daemon, MASTER)),
    Kind("kill-slave", partial(kill_daemon, SLAVE), needs="slave"),
    Kind("stop-slave-continue", partial(pause_daemon, SLAVE), needs="slave", may_pass=True),
    Kind("stop-slave-restart", partial(stop_and_kill_daemon, SLAVE), needs="slave"),
    Kind("kill-prefill", partial(kill_daemon, PREFILL), weight=2, needs="prefill"),
    Kind("stop-prefill-continue", partial(pause_daemon, PREFILL), needs="prefill", may_pass=True),
    Kind("clear-transfers", clear_transfers, needs="prefill", may_pass=True),
    Kind("silent-link", partial(cut_link, "silent"), weight=2, needs="slave", may_pass=True),
    Kind("reset-link", partial(cut_link, "reset"), weight=2, needs="slave"),
)
# First faults, which return before their recovery is over.
OPENINGS = (
    Kind("kill-worker", _just_kill_worker, weight=4),
    Kind("raise", partial(raise_in_worker, orders=["raise"]), weight=3),
    Kind("kill-master", partial(kill_daemon, MASTER), weight=2),
    Kind("kill-slave", partial(kill_daemon, SLAVE), needs="slave"),
    Kind("reset-link", partial(cut_link, "reset"), weight=3, needs="slave"),
)
IN_KV_WRITES = (
    Kind("kill-in-kv-write", kill_in_kv_write, weight=5),
    Kind("kill-in-kv-move", kill_in_kv_move, weight=3, needs="reference"),
)
IN_UPDATES = (
    Kind("update", update),
    Kind("kill-worker-in-update", partial(break_worker_in_update, "die"), weight=4, may_pass=True),
    Kind("raise-in-update", partial(break_worker_in_update, "raise"), may_pass=True),
    Kind("kill-scheduler-in-update", partial(kill_in_update, None), needs="reference"),
    Kind("kill-master-in-update", partial(kill_in_update, MASTER)),
    Kind("kill-slave-in-update", partial(kill_in_update, SLAVE), weight=2, needs="slave"),
)
KINDS = (*SINGLE, *IN_KV_WRITES, *IN_UPDATES, Kind("second-fault", strike_twice, weight=7))


def plan(random, count, layouts, kinds):
    """Each layout's faults, by its name. Every kind comes once before the weights count."""
    fitting = {
        layout.name: [kind for kind in kinds if kind.needs in layout.parts] for layout in layouts
    }
    decks = {name: [] for name, each in fitting.items() if each}
    unused = set(kinds)
    for index in range(count):
        name = list(decks)[index % len(decks)]
        dealt = Counter(decks[name])
        turns = {
            kind: (0, not kind.needs) if kind in unused else (1, dealt[kind] / kind.weight)
            for kind in random.sample(fitting[name], len(fitting[name]))
        }
        decks[name].append(kind := min(turns, key=turns.get))
        unused.discard(kind)
    return {name: random.sample(deck, len(deck)) for name, deck in decks.items()}
