"""One layout's daemons under load, with the harness in systemd's place."""

import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

from executor.process.child import inherit_orphans
from stepring import Client, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.chaos.cable import Cable
from tests.chaos.errors import Broken
from tests.chaos.load import Load
from tests.chaos.mailbox import STACKS_SIGNAL, Mailbox
from tests.daemon import COMMAND, Daemon, as_flags, environment, free_address

POLL_SECONDS = 0.02
SETTINGS = {
    "backend": "tests.chaos.backend:ChaosBackend",
    "device": "cpu",
    # Few enough for preemptions, and room on the host for some of those.
    "kv_blocks": 24,
    "swap_gib": 2**-13,
    "max_model_len": 256,
    "step_timeout": 2,
    "fault_grace": 1,
    "keepalive": 1,
}
# The double takes much longer over a pass.
QUEUED = {"device": "cuda", "dtype": "float32", "step_timeout": 5}


@dataclass(frozen=True)
class Layout:
    name: str
    family: str
    sizes: dict

    @property
    def has_slave(self):
        return "nodes" in self.sizes

    @property
    def has_prefill(self):
        return "role" in self.sizes

    @property
    def is_queued(self):
        return "device" in self.sizes

    @property
    def parts(self):
        """What it has beside a master, of which some faults need one."""
        return {None, "slave" * self.has_slave, "prefill" * self.has_prefill}


LAYOUTS = (
    Layout("tp", "llama", {"tp": 2}),
    Layout("dp", "llama", {"dp": 2}),
    Layout("dp-ep", "mixtral", {"dp": 2, "ep": 2}),
    Layout("pd", "llama", {"role": "decode", "tp": 2, "kv_pull_timeout": 1}),
    Layout("nodes-tp", "llama", {"nodes": 2, "tp": 2}),
    Layout("nodes-dp", "llama", {"nodes": 2, "dp": 2}),
)


class Instance:
    def __init__(self, layout, folder, patience):
        self.layout = layout
        self.folder = folder
        self.patience = patience  # seconds after which a wait is a hang
        self.mailbox = Mailbox(folder / "mailbox")
        self.mailbox.folder.mkdir(parents=True)
        self.daemons = []
        self.cable = self.load = self.prefill = None
        self.master_may_exit = False

    @property
    def master(self):
        return self.daemons[0]

    def status(self):
        """The master's, or an empty one if that does not answer."""
        return status_of(self.master)

    def statuses(self):
        """The master's, and the prefill instance's if there is one."""
        return [status_of(daemon) for daemon in (self.master, self.prefill) if daemon]

    def epochs(self):
        groups = [status.groups for status in self.statuses()]
        return [(g.epoch.boot_id, g.epoch.number) for each in groups for g in each if all(groups)]

    def workers(self):
        """The living ones. Each is looked up among its daemon's children."""
        found = []
        for daemon in self.daemons:
            children = {each.pid: each for each in psutil.Process(daemon.process.pid).children()}
            for worker in status_of(daemon).workers:
                if worker.pid in children and is_alive(children[worker.pid]):
                    found.append(children[worker.pid])
        return list(dict.fromkeys(found))

    def note(self, text):
        with (self.folder / "harness.log").open("a") as log:
            now = time.time()
            print(
                f"{time.strftime('%T', time.gmtime(now))}.{int(now % 1 * 1e3):03}", text, file=log
            )

    def run_for(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.load.pump(left)
        for daemon in self.daemons:
            code = daemon.process.poll()
            if code == 1 and daemon is self.master and self.master_may_exit:
                self.note("the master has exited with 1; restarting it")
                self.master_may_exit = False
                daemon.start()
            elif code is not None:
                raise Broken(f"the {daemon.log_file.stem} exited by itself, with code {code}")

    def wait_until(self, condition, what):
        deadline = time.monotonic() + self.patience
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise Broken(f"a hang: waited {self.patience:g} s for {what}")
            self.run_for(POLL_SECONDS)
        return result

    def wait_ready(self):
        def ready():
            return all(status_of(daemon).state == pb.STATE_READY for daemon in self.daemons)

        self.wait_until(ready, "every node to be ready")

    def wait_stepping(self):
        self.wait_ready()
        before = [group.steps for group in self.wait_until(lambda: self.status().groups, "status")]

        def stepped():
            status = self.status()
            return status.state == pb.STATE_READY and all(
                group.steps > steps for group, steps in zip(status.groups, before, strict=True)
            )

        self.wait_until(stepped, "a step on every DP group")
        if self.prefill:
            pulls = self.status().kv_transfer.pulls_ok
            self.wait_until(lambda: self.status().kv_transfer.pulls_ok > pulls, "a pull")

    def finish_requests(self):
        self.load.concurrency = 0
        self.wait_until(lambda: not self.load.jobs, "the open requests to finish")

    def stop(self):
        """As a user would: the scheduler, and then the master, which takes the slave with it."""
        self.load.process.stdin.close()
        self.load.process.wait(self.patience)
        for daemon in filter(None, (self.master, self.prefill)):
            daemon.process.terminate()
        for process in (self.load.process, *(daemon.process for daemon in self.daemons)):
            if code := process.wait(self.patience):
                raise Broken(f"a clean stop ended in code {code} for {process.args}")

    def record_state(self):
        for daemon in self.daemons:
            self.note(f"the {daemon.log_file.stem}'s status:\n{status_of(daemon)}")
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                self.note(f"{process} of {process.ppid()}: {' '.join(process.cmdline())[:100]}")
                process.send_signal(STACKS_SIGNAL)
        time.sleep(0.5)  # for the stacks to reach the daemons' logs


def status_of(daemon):
    with suppress(StepringError):
        return daemon.client.status(timeout=2)
    return pb.Status()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def run_instance(layout, model, folder, random, patience):
    """Whatever outlives its parent becomes this process's child, and so cannot hide."""
    inherit_orphans()
    instance = Instance(layout, folder, patience)
    env = environment(
        TMPDIR=str(folder), CHAOS_MAILBOX=str(instance.mailbox.folder), OMP_NUM_THREADS="1"
    )

    def start_daemon(name, listen, **own):
        settings = SETTINGS | layout.sizes | {"model": model, "listen": listen} | own
        command = [*COMMAND, "serve", *as_flags(settings)]
        client = stack.enter_context(Client(listen))
        instance.daemons.append(Daemon(command, env, listen, folder / f"{name}.log", client, None))
        stack.callback(instance.daemons[-1].kill)

    with ExitStack() as stack:
        stack.callback(_end_descendants, set(psutil.Process().children(recursive=True)))
        start_daemon("master", free_address() if layout.has_slave else f"unix:{folder}/master")
        if layout.has_slave:
            instance.cable = Cable(instance.master.address)
            stack.callback(instance.cable.close)
            master = instance.cable.address
            start_daemon("slave", f"unix:{folder}/slave", node_rank=1, master=master)
        addresses = [instance.master.address]
        if layout.has_prefill:
            start_daemon(
                "prefill",
                f"unix:{folder}/prefill",
                role="prefill",
                tp=1,
                block_size=8,
                kv_blocks=48,
            )
            instance.prefill = instance.daemons[-1]
            addresses.append(instance.prefill.address)
        instance.load = Load(addresses, folder / "scheduler.log", random)
        instance.load.start()
        stack.callback(instance.load.kill)
        try:
            yield instance
        except Exception:
            instance.record_state()
            raise


def _end_descendants(spared):
    processes = set(psutil.Process().children(recursive=True)) - spared
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, 15)
