"""The Containerfile's scripts, with the environment that has vLLM in place of a base image."""

import os
import re
import shutil
import sys
from pathlib import Path

from tests.daemon import ROOT
from tests.integration.deploy.support import run

CONTAINERFILE = (ROOT / "Containerfile").read_text()
INSTALL = re.search(r"^RUN --mount=\S*target=([^,]+)\S* \1/(\S+)$", CONTAINERFILE, re.M)[2]
ENTRYPOINT = re.search(r"^COPY \S+ (\S+) (\S+)\n(?s:.*)^ENTRYPOINT \[\"\2\"]", CONTAINERFILE, re.M)[
    1
]


def output(*command, **options):
    return run(*command, capture_output=True, text=True, **options).stdout


def test_the_install_changes_nothing_in_the_base_and_its_doctor_is_content(tmp_path):
    context, image = tmp_path / "context", tmp_path / "image"
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    for name in output("git", "ls-files", *allowed, cwd=ROOT).splitlines():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, context / name)
    (base,) = ROOT.glob(".venv-vllm/lib/python3*/site-packages")
    run(ROOT / ".venv-vllm/bin/python", "-m", "venv", "--without-pip", image)
    (own,) = image.glob("lib/python3*/site-packages")
    (own / "base.pth").write_text(str(base))

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{image / 'bin'}:{os.environ['PATH']}"
    (quick := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0')
    quick.chmod(0o755)
    run(context / INSTALL, env=env | {"CC": str(quick)})
    added, had = ({x.name.split("-")[0] for x in at.glob("*.dist-info")} for at in (own, base))
    assert added & had == {"stepring"}

    flags = "--device=cpu", "--backend=vllm", "--listen=127.0.0.1:0"
    shown = output(context / ENTRYPOINT, "doctor", *flags, env=env, cwd=tmp_path)
    assert re.search(r"^ok +backend +vllm$", shown, re.M)


def test_the_entrypoint_sets_up_cann_and_hands_on_its_arguments(tmp_path):
    scripts = {
        "ascend-toolkit/set_env.sh": f'export ASCEND_HOME_PATH={tmp_path}/cann SEEN="cann($*)"',
        "cann/share/info/ascendnpu-ir/bin/set_env.sh": 'SEEN+=" compiler($*)"',
        "nnal/atb/set_env.sh": 'SEEN+=" atb($*)"',
        "stepring": '#!/bin/sh\nprintf "%s|" "$SEEN" "$@"',
        "entrypoint": (ROOT / ENTRYPOINT).read_text().replace("/usr/local/Ascend", str(tmp_path)),
    }
    for name, text in scripts.items():
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.defpath}"}
    shown = output(tmp_path / "entrypoint", "serve", "a b", env=env)
    assert shown == "cann() compiler() atb(--cxx_abi=1)|serve|a b|"
