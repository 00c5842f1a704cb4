"""The faults. Each returns once the harness has undone whatever systemd or an operator would."""

import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.chaos.instance import LAYOUTS, is_alive
from tests.chaos.leaks import fork_server_of
from tests.chaos.load import end

MASTER, SLAVE, PREFILL = 0, 1, 1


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
        send(instance, fork_server_of(daemon), signal.SIGKILL)
    signal_worker(signal.SIGKILL, instance, random)


def raise_in_worker(instance, random, orders=("raise", "raise", "spoil")):
    worker = pick_worker(instance, random)
    if instance.layout.is_queued and "spoil" in orders:
        orders = (*orders, "spoil later", "hang later")
    order, stage = random.choice(orders), random.choice(["forward", "sampled"])
    instance.note(f"{order} at {stage} in {worker.pid}")
    link = instance.mailbox.post(order, stage, worker.pid)
    instance.wait_until(lambda: not (link.is_symlink() and is_alive(worker)), "a forward pass")


def kill_daemon(node, instance, random):
    daemon = instance.daemons[node]
    instance.note(f"SIGKILL to {daemon.process.pid}, and a restart")
    daemon.kill()
    daemon.start()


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
    _wait_for_a_token(instance)


def pause_scheduler(instance, random):
    send(instance, instance.load.process, signal.SIGSTOP)
    outage(instance, random)
    send(instance, instance.load.process, signal.SIGCONT)


def supersede_scheduler(instance, random):
    """The successor has to get the leases while the stopped one still has its connection."""
    send(instance, stopped := instance.load.process, signal.SIGSTOP)
    try:
        instance.load.start()
        _wait_for_a_token(instance)
    finally:
        end(stopped)


def _wait_for_a_token(instance):
    tokens = instance.load.tokens
    instance.wait_until(lambda: instance.load.tokens > tokens, "a token from the new scheduler")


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
    stage = random.choice(["join", "allocate"] + ["leave"] * (not first.name.startswith("kill")))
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
    needs: str | None = None  # "slave" or "prefill"
    may_pass: bool = False  # it can be over before a deadline, and then ends no epoch

    @property
    def hits_worker(self):
        return "worker" in self.name or self.name in ("raise", "kill-fork-server")


SINGLE = (
    Kind("kill-worker", partial(signal_worker, signal.SIGKILL), weight=3),
    Kind("stop-worker", partial(signal_worker, signal.SIGSTOP), weight=2),
    Kind("stop-worker-continue", pause_worker, may_pass=True),
    Kind("raise", raise_in_worker, weight=3),
    Kind("kill-fork-server", kill_fork_server),
    Kind("kill-scheduler", kill_scheduler, weight=2),
    Kind("stop-scheduler-continue", pause_scheduler, may_pass=True),
    Kind("stop-scheduler-replace", supersede_scheduler),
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
KINDS = (*SINGLE, Kind("second-fault", strike_twice, weight=7))


def plan(random, count, kinds=KINDS):
    """Each layout's faults, by its name. Every kind comes once before the weights count."""
    fitting = {
        layout.name: [kind for kind in kinds if kind.needs in layout.parts] for layout in LAYOUTS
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
