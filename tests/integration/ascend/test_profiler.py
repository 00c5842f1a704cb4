"""torch_npu's profiler on vllm-ascend's worker, and where the real one puts its trace."""

import re

import pytest

from tests.daemon import run_daemon
from tests.executor.profiling.support import assert_profiles
from tests.integration.ascend.emulated import NPU
from tests.integration.ascend.test_torch_npu import REAL
from workers.platform.ascend.trace import TRACE_FILE


@pytest.mark.usefixtures("double")
def test_a_trace_is_in_the_folder_that_torch_npu_makes(tiny_llama, tmp_path):
    with run_daemon(tiny_llama, backend="vllm", kv_blocks=4, profile_dir=tmp_path, **NPU) as daemon:
        paths = [*assert_profiles(daemon), *assert_profiles(daemon)]
    assert paths[0] != paths[1]
    for path in paths:
        name = str(path.relative_to(tmp_path))
        assert re.fullmatch(rf"stage0_rank0_\d+_\d+_\d+_ascend_pt/{TRACE_FILE}", name)


def test_the_real_profiler_names_its_files_so():
    def source(name):
        return (REAL / "profiler" / name).read_text()

    folder, file = TRACE_FILE.split("/")
    creator = source("_profiler_path_creator.py")
    assert re.search(r'"\{}_\{}".format\(\s*self._worker_name or .*,\s*str\(os.getpid', creator)
    assert '"{}_{}_ascend_pt".format(worker_name, ' in creator
    assert f'OUTPUT_DIR = "{folder}"' in source("analysis/prof_common_func/_constant.py")
    assert f'TRACE_VIEW = "{file}"' in source("analysis/prof_view/_trace_view_parser.py")
