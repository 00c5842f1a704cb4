"""Does for the manifests what Kubernetes would, as far as that needs no container engine.

A pod has its own network and pids, and no capabilities. Its volumes are folders, and the names of
Services are in /etc/hosts. Its secrets come from the commands in the manual.
"""

import json
import os
import re
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import psutil
import yaml

from tests.daemon import ROOT, environment, wait_for
from tests.integration.deploy.support import COMPLETION, ask, replace_file, run, running

MANIFESTS = ROOT / "kubernetes"
NETWORK = "10.78.0"
ON_THIS_MACHINE = ["--device=cpu", "--kv-blocks=32"]


def read(*names):
    return [each for name in names for each in yaml.safe_load_all((MANIFESTS / name).read_text())]


def make_secrets(folder):
    """A folder for each."""
    manual = (ROOT / "docs/deploy.md").read_text().replace("\\\n", "")
    for line in re.findall(r"^examples/make_certs.sh .*", manual, re.MULTILINE):
        script, *arguments = shlex.split(line, comments=True)
        run(ROOT / script, *arguments, cwd=folder, capture_output=True)
    for name, flags in re.findall(r"^kubectl create secret generic (\S+)(.*)", manual, re.M):
        (folder / name).mkdir()
        for key, source in re.findall(r"--from-file=([\w.]+)=(\S+)", flags):
            shutil.copy(folder / source, folder / name / key)
        for key in re.findall(r"--from-literal=(\w+)=", flags):
            (folder / name / key).write_text("a-key")


class Pod:
    def __init__(self, workload, index, number, folder, stack):
        template = workload["spec"]["template"]
        self.spec, self.ip, self._stack = template["spec"], f"{NETWORK}.{number}", stack
        (self.container,) = self.spec["containers"]
        self.labels, self.names = dict(template["metadata"]["labels"]), []
        if service := workload["spec"].get("serviceName"):
            self.labels["apps.kubernetes.io/pod-index"] = str(index)
            self.names.append(f"{workload['metadata']['name']}-{index}.{service}")
        self._folder = folder
        self._env = {each["name"]: self._value(each) for each in self.container["env"]}
        self._env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

        holder = stack.enter_context(running(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        own = Path("/proc/self/ns/net").readlink()
        wait_for(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
        self._inside = ["nsenter", "--net", f"--target={holder.pid}"]
        ip(f"link add pod{number} up master pods type veth peer name eth0 netns {holder.pid}")
        for each in f"address add {self.ip}/24 dev eth0", "link set eth0 up", "link set lo up":
            ip(each, self._inside)

    def start(self, *more):
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda found: self._env[found[1]], self._mounted(each))
            for each in self.container["args"]
        ]
        command = [*self._inside, "unshare", "--pid", "--kill-child", "--mount-proc"]
        command += ["setpriv", "--no-new-privs", "--bounding-set=-all"]
        command += [ROOT / "container/entrypoint.sh", *arguments, *more]
        self.process = self._stack.enter_context(running(command, env=environment(**self._env)))

    def passes(self, kind):
        assert self.process.poll() is None
        probe = self.container[f"{kind}Probe"]
        if "exec" in probe:
            command = [*self._inside, *probe["exec"]["command"]]
            return not subprocess.run(command, env=environment(**self._env), timeout=60).returncode
        get = probe["httpGet"]
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # as the kubelet
        context = context if get.get("scheme") == "HTTPS" else None
        return ask(self.address(get["port"]), get["path"], context=context)[0] == 200

    def wait(self, kind):
        """An exec probe takes a core for a while, so `health` does the waiting."""
        if command := self.container[f"{kind}Probe"].get("exec", {}).get("command"):
            run(*self._inside, *command, "--wait=200", env=environment(**self._env))
        wait_for(lambda: self.passes(kind), 60)

    def address(self, name):
        (found,) = (each for each in self.container["ports"] if each["name"] == name)
        return self.ip, found["containerPort"]

    def terminate(self):
        (first,) = psutil.Process(self.process.pid).children()
        first.send_signal(signal.SIGTERM)

    def exit_code(self):
        return self.process.wait(self.spec["terminationGracePeriodSeconds"])

    def _value(self, variable):
        if "value" in variable:
            return self._mounted(variable["value"])
        if secret := variable["valueFrom"].get("secretKeyRef"):
            return (self._folder / secret["name"] / secret["key"]).read_text()
        path = variable["valueFrom"]["fieldRef"]["fieldPath"]
        return self.labels[re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]

    def _mounted(self, text):
        volumes = {each["name"]: each for each in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume = volumes[mount["name"]]
            source = volume.get("secret") or volume.get("persistentVolumeClaim") or {}
            if name := source.get("secretName") or source.get("claimName"):
                start = rf"(^|(?<==)){mount['mountPath']}"
                text = re.sub(start, str(self._folder / name), text)
        return text


def ip(command, inside=()):
    run(*inside, "ip", *command.split())


def hosts(objects, pods):
    """Only a headless Service that publishes them names pods that are not ready."""
    yield "127.0.0.1 localhost\n"
    for service in (each for each in objects if each["kind"] == "Service"):
        name, spec = service["metadata"]["name"], service["spec"]
        if spec.get("clusterIP") == "None" and spec.get("publishNotReadyAddresses"):
            for pod in (each for each in pods if spec["selector"].items() <= each.labels.items()):
                own = [each for each in pod.names if each.endswith(f".{name}")]
                yield from (f"{pod.ip} {each}\n" for each in (name, *own))


def serve(manifest, model, folder):
    """Leaves the text of a completion in the folder."""
    objects = read(manifest, "gateways.yaml")
    make_secrets(folder)
    shutil.copytree(model, folder / "stepring-models/current")
    ip("link add pods up type bridge")
    ip(f"address add {NETWORK}.1/24 dev pods")
    with ExitStack() as stack:
        numbers = count(2)
        *daemons, gateway = pods = [
            Pod(each, index, next(numbers), folder, stack)
            for each in objects
            if "template" in each["spec"]
            # The pods of a Deployment are alike, so one stands for all.
            for index in range(each["spec"]["replicas"] if each["kind"] == "StatefulSet" else 1)
        ]
        replace_file("/etc/hosts", "".join(hosts(objects, pods)), folder)

        gateway.start("--drain-delay=0.5")
        gateway.wait("startup")
        assert (gateway.passes("liveness"), gateway.passes("readiness")) == (True, False)
        master, *slaves = daemons
        flags = *ON_THIS_MACHINE, f"--tp={len(daemons)}"
        master.start(*flags)
        master.wait("startup")
        if slaves:
            assert (master.passes("liveness"), master.passes("readiness")) == (True, False)
        for slave in slaves:
            slave.start(*flags)
        for pod in pods:
            pod.wait("readiness")

        context = ssl.create_default_context(cafile=folder / "certs/ca.pem")
        request = gateway.address("https"), "/v1/completions", COMPLETION | {"model": "default"}
        assert ask(*request, {}, context, "stepring-gateway")[0] == 401
        _, answer = ask(*request, {"Authorization": "Bearer a-key"}, context, "stepring-gateway")
        (folder / "text").write_text(json.loads(answer)["choices"][0]["text"])

        context.load_cert_chain(folder / "certs/gateway.pem", folder / "certs/gateway.key")
        _, metrics = ask(master.address("metrics"), "/metrics", context=context, name="stepring")
        assert 'stepring_state{state="ready"} 1' in metrics

        for pod in pods:
            pod.terminate()
        assert [pod.exit_code() for pod in pods] == [0] * len(pods)


def serve_on_one_node(model, folder):
    serve("one-node.yaml", model, folder)


def serve_on_two_nodes(model, folder):
    serve("multi-node.yaml", model, folder)
