import ascend_kernels
import ascend_linear_kernels


def _register_atb_extensions():
    # NPUWorker calls this as it starts, by when vLLM has been imported.
    ascend_kernels._install()
    ascend_linear_kernels._install()
