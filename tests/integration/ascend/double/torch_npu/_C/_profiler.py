class ProfilerActivity:
    CPU = "CPU"
    NPU = "NPU"
