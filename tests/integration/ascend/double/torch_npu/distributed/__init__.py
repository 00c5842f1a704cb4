def reinit_process_group(group=None, rebuild_link=True):
    print("HCCL is aborted" if rebuild_link else "HCCL is resumed", flush=True)
