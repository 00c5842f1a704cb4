"""The NPUs that the driver shows, and the three ways in which they are numbered.

/dev/davinciN carries the physical id. The driver counts the nodes that it can see from 0, so in a
container with davinci6 and davinci7 they are 0 and 1; ASCEND_RT_VISIBLE_DEVICES lists those driver
ids. torch_npu, and so --device-ids, counts the listed devices from 0 again.
"""

import grp
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from workers.errors import ConfigError

DEV = Path("/dev")
DRIVER = Path("/usr/local/Ascend/driver")
VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"

_MANAGER = "davinci_manager"
# Not every generation has the last two.
_SHARED_NODES = (_MANAGER, "devmm_svm", "hisi_hdc")
_NPU_SMI_TIMEOUT = 30


def present() -> bool:
    """Whether this machine has an Ascend driver or device nodes."""
    return bool(_nodes()) or (DEV / _MANAGER).exists() or DRIVER.exists()


def faults() -> Iterator[str]:
    """After a boot, the driver's service takes a while to make the nodes."""
    nodes = _nodes()
    if present() and not (nodes and (DEV / _MANAGER).exists()):
        yield (
            f"{DEV / (_MANAGER if nodes else 'davinci0')} is missing. See that `npu-smi info` "
            f"lists the NPUs; a container needs --device for each {DEV}/davinciN and for "
            f"{', '.join(_SHARED_NODES)}."
        )


def problems(device_ids: Sequence[int]) -> Iterator[str]:
    nodes = _nodes()
    if not present():
        yield (
            f"There is no Ascend driver: neither {DRIVER} nor {DEV}/davinci* exists. Install the "
            "driver and firmware, pass them into the container, or use --device cpu."
        )
        return
    if any(faults()):
        return
    needed = [DEV / name for name in _SHARED_NODES if (DEV / name).exists()]
    try:
        needed += [nodes[index] for index in driver_ids(device_ids or [0])]
    except ConfigError as error:
        yield str(error)
    if denied := [node for node in needed if not os.access(node, os.R_OK | os.W_OK)]:
        yield (
            f"This user may not read and write {', '.join(map(str, denied))}. Add the user to the "
            f"group {_group(denied[0])}; in a systemd unit, with SupplementaryGroups=."
        )


def driver_ids(device_ids: Sequence[int]) -> list[int]:
    """The driver's ids for torch_npu's."""
    visible = _visible(len(_nodes()))
    if max(device_ids) >= len(visible):
        source = f"{VISIBLE}={os.environ[VISIBLE]}" if VISIBLE in os.environ else "the driver"
        raise ConfigError(
            f"NPU {max(device_ids)} is needed, but {source} shows only {len(visible)}, counted "
            "from 0. Change --device-ids or --tp, or make more NPUs visible."
        )
    if len(set(device_ids)) < len(device_ids):
        raise ConfigError("--device-ids names an NPU twice. HCCL needs one for each worker.")
    return [visible[device_id] for device_id in device_ids]


def pci_addresses(device_ids: Sequence[int]) -> list[str]:
    """Where the devices sit on the PCI bus. npu-smi has a row for each, in the driver's order."""
    table = subprocess.run(
        ["npu-smi", "info"], capture_output=True, check=True, timeout=_NPU_SMI_TIMEOUT, text=True
    ).stdout
    addresses = re.findall(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b", table.lower())
    if len(addresses) != len(_nodes()):
        raise ConfigError(
            f"`npu-smi info` has {len(addresses)} PCI addresses for {len(_nodes())} NPUs"
        )
    return [addresses[index] for index in driver_ids(device_ids)]


def _nodes() -> list[Path]:
    nodes = [node for node in DEV.glob("davinci*") if re.fullmatch(r"davinci\d+", node.name)]
    return sorted(nodes, key=lambda node: int(node.name.removeprefix("davinci")))


def _visible(count: int) -> list[int]:
    """Refuses the lists that torch_npu would silently cut short or take for empty."""
    text = os.environ.get(VISIBLE)
    if text is None:
        return list(range(count))
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", text):
        raise ConfigError(
            f"{VISIBLE}={text!r} is not a list of NPUs. Write it like 0,1,2, without spaces or "
            "ranges, or unset it."
        )
    ids = [int(part) for part in text.split(",")]
    if ids != sorted(set(ids)):
        raise ConfigError(
            f"{VISIBLE}={text} hides every NPU, because the ids must ascend. Write "
            f"{','.join(map(str, sorted(set(ids))))}, and give the order with --device-ids."
        )
    if ids[-1] >= count:
        raise ConfigError(
            f"{VISIBLE}={text} names NPU {ids[-1]}, but the driver shows only {count}. Count them "
            f"from 0, whatever the numbers of the {DEV}/davinciN in a container."
        )
    return ids


def _group(node: Path) -> str:
    gid = node.stat().st_gid
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:  # The host's group has no name inside a container.
        return str(gid)
