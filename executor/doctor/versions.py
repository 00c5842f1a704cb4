"""The installed software, against what stepring requires."""

import platform
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from executor.doctor.finding import Finding

SHOWN = ("stepring", "torch", "transformers", "vllm", "vllm-ascend", "torch-npu")
OF_THE_DEVICES = ("triton", "triton-ascend", "flashinfer-python", "compressed-tensors")


def examine() -> Iterator[Finding]:
    system = f"Linux {platform.release()} on {platform.machine()}, {' '.join(platform.libc_ver())}"
    packages = ", ".join(f"{name} {found}" for name in SHOWN if (found := _version(name)))
    for text in f"{system}, Python {platform.python_version()}", packages:
        yield Finding("versions", "ok", text, is_shareable=True)
    for each in _requirements():
        found, wanted = _version(each.name), f"{each.name}{each.specifier}"
        if found and each.specifier.contains(found, prereleases=True):
            continue
        text = f"{each.name} is {found or 'not installed'}. Run `pip install '{wanted}'`"
        if not each.marker:
            yield Finding("versions", "problem", text, is_shareable=True)
        elif each.marker.evaluate({"extra": "gateway"}):
            yield Finding("versions", "warning", f"{text} for the gateway", is_shareable=True)


def installed() -> dict[str, str]:
    """Only the packages that bear on stepring, since a private one's name may be a secret."""
    names = {*SHOWN, *OF_THE_DEVICES, *(each.name for each in _requirements())}
    return {name: found for name in sorted(names) if (found := _version(name))}


def _requirements() -> Iterator[Requirement]:
    return map(Requirement, metadata.requires("stepring") or ())


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""
