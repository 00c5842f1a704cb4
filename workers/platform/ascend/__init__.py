"""What is particular to Ascend NPUs. Importing this package loads neither torch nor torch_npu."""

from workers.platform.ascend.checks import check
from workers.platform.ascend.devices import present
from workers.platform.ascend.failures import failure_kind
from workers.platform.ascend.software import hide, load

__all__ = ["check", "failure_kind", "hide", "load", "present"]
