class ProfilerLevel:
    Level1 = "Level1"


class _ExperimentalConfig:
    def __init__(self, profiler_level):
        pass
