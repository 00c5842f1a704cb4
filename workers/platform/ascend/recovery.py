"""torch_npu's way out of a kernel or a collective that will never end."""

import importlib


def stop(device_id: int) -> None:
    """From any thread. What is running on the device then raises FORCE STOP."""
    npu = importlib.import_module("torch_npu").npu
    npu.set_device(device_id)  # the runtime keeps a current device for each thread
    if code := npu.stop_device(device_id):
        raise RuntimeError(f"torch_npu could not stop device {device_id}: code {code}")


def restart(device_id: int) -> None:
    """Memory keeps its contents, so the weights stay."""
    torch_npu = importlib.import_module("torch_npu")
    torch_npu.npu.restart_device(device_id)
    if importlib.import_module("torch.distributed").is_initialized():
        torch_npu.distributed.reinit_process_group(rebuild_link=False)
