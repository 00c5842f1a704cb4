"""One layout's daemons under load, with the harness in systemd's place."""

import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from stepring import Client, StepringError
from stepring.v1 import executor_pb2 as pb
from tests import zygote
from tests.chaos.cable import Cable
from tests.chaos.errors import Broken
from tests.chaos.load import ReferenceLoad
from tests.chaos.mailbox import STACKS_SIGNAL, Mailbox
from tests.chaos.workload import WEIGHTS
from tests.daemon import COMMAND, as_flags, environment, free_address

POLL_SECONDS = 0.05
START_SECONDS = 600
WORKING_FOLDER = ".cwd"  # of all its processes, and of no other


class Daemon:
    def __init__(self, name, settings, client, log_file, popen):
        self.name, self.address, self.client = name, settings["listen"], client
        self.is_dead = True  # by the harness's hand
        self._settings, self._log_file, self._popen = settings, log_file, popen

    def start(self, model):
        command = [*COMMAND, "serve", *as_flags(self._settings | {"model": model})]
        with self._log_file.open("a") as log:
            self.process, self.is_dead = self._popen(command, stderr=log), False

    def kill(self):
        if not self.is_dead:
            self.process.kill()
            self.process.wait(15)
            self.is_dead = True


class Instance:
    def __init__(self, layout, folder, patience):
        self.layout = layout
        self.folder = folder
        self.models = folder.with_name(layout.family)
        self.patience = patience  # seconds after which a wait is a hang
        self.mailbox = Mailbox(folder / "mailbox")
        self.mailbox.folder.mkdir(parents=True)
        (folder / WORKING_FOLDER).mkdir()
        self.daemons = []
        self.cable = self.load = self.prefill = None
        self.master_may_exit = False
        self.weights = WEIGHTS[0]  # the name of those that it serves
        self.fingerprints = {}  # by that name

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

    def processes(self):
        """All that it has started, orphans too, by the folder in which they run. And zombies."""
        ours = self.folder / WORKING_FOLDER
        found = {each for each in psutil.process_iter() if _folder_of(each) == ours}
        for parent in list(found):
            with suppress(psutil.NoSuchProcess):
                found.update(parent.children())
        return found

    def kill(self, daemon):
        self.note(f"SIGKILL to the {daemon.name}, {daemon.process.pid}")
        daemon.kill()

    def start_the_dead(self):
        """An operator has put the last update into each one's settings."""
        for daemon in self.daemons:
            if daemon.is_dead:
                daemon.start(self.models / self.weights)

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
            code = None if daemon.is_dead else daemon.process.poll()
            if code == 1 and daemon is self.master and self.master_may_exit:
                self.note("the master has exited with 1; restarting it")
                self.master_may_exit, daemon.is_dead = False, True
                self.start_the_dead()
            elif code is not None:
                raise Broken(f"the {daemon.name} exited by itself, with code {code}")

    def wait_until(self, condition, what, patience=0, poll=POLL_SECONDS):
        deadline = time.monotonic() + (patience := patience or self.patience)
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise Broken(f"a hang: waited {patience:g} s for {what}")
            self.run_for(poll)
        return result

    def run_for_tokens(self, count):
        wanted = self.load.tokens + count
        self.wait_until(lambda: self.load.tokens >= wanted, f"{count} tokens", poll=0.004)

    def wait_ready(self, patience=0):
        def ready():
            return all(status_of(daemon).state == pb.STATE_READY for daemon in self.daemons)

        self.wait_until(ready, "every node to be ready", patience)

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
        if code := self.load.stop(self.patience):
            raise Broken(f"a clean stop ended in code {code} for the scheduler")
        for daemon in filter(None, (self.master, self.prefill)):
            daemon.process.terminate()
        for daemon in self.daemons:
            if code := daemon.process.wait(self.patience):
                raise Broken(f"a clean stop ended in code {code} for the {daemon.name}")

    def record_state(self):
        for daemon in self.daemons:
            self.note(f"the {daemon.name}'s status:\n{status_of(daemon)}")
        for process in self.processes():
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


def _folder_of(process):
    with suppress(psutil.Error):
        return Path(process.cwd())
    return None


def launcher(layout, folder, forks):
    """A Popen for this instance. A zygote spares each start, and each restart, its imports."""
    env = environment(
        TMPDIR=str(folder), CHAOS_MAILBOX=str(folder / "mailbox"), OMP_NUM_THREADS="1"
    )

    def popen(command, **options):
        preloads = layout.backend == "vllm" and "serve" in command
        own = env | {"ZYGOTE_PRELOAD": "tests.chaos.vllm_preload"} if preloads else env
        start = zygote.Popen if forks else subprocess.Popen
        return start(command, env=own, cwd=folder / WORKING_FOLDER, **options)

    return popen


@contextmanager
def run_instance(layout, folder, random, patience, forks):
    """The models are beside the folder, under their family's name."""
    instance, popen = Instance(layout, folder, patience), launcher(layout, folder, forks)

    def add_daemon(name, listen, **own):
        settings = layout.settings | {"listen": listen, "weights_dir": instance.models} | own
        client = stack.enter_context(Client(listen))
        instance.daemons.append(
            daemon := Daemon(name, settings, client, folder / f"{name}.log", popen)
        )
        stack.callback(daemon.kill)
        return daemon

    with ExitStack() as stack:
        stack.callback(_end_all, instance)
        address = free_address() if layout.has_slave else f"unix:{folder}/master"
        addresses = [add_daemon("master", address).address]
        if layout.has_slave:
            instance.cable = Cable(address)
            stack.callback(instance.cable.close)
            add_daemon("slave", f"unix:{folder}/slave", node_rank=1, master=instance.cable.address)
        if layout.has_prefill:
            own = {"role": "prefill", "tp": 1, "kv_blocks": 48}
            own |= {"block_size": 4, "kv_blocks": 96} if layout.backend == "torch" else {}
            instance.prefill = add_daemon("prefill", f"unix:{folder}/prefill", **own)
            addresses.append(instance.prefill.address)
        if layout.has_plugin:
            from tests.chaos.plugin_load import PluginLoad  # which needs vLLM's environment

            instance.load = PluginLoad(address, folder, instance.models / WEIGHTS[0], random)
        else:
            instance.load = ReferenceLoad(addresses, folder / "scheduler.log", random, popen)
        instance.load.start()
        stack.callback(instance.load.kill)
        try:
            instance.start_the_dead()
            instance.wait_ready(START_SECONDS)
            if layout.has_plugin:
                instance.load.wait_ready()
            instance.fingerprints[instance.weights] = (
                instance.master.client.info().model.weights_fingerprint
            )
            yield instance
        except Exception:
            instance.record_state()
            raise


def _end_all(instance):
    processes = instance.processes()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
