"""The real package makes this module as it loads."""

from ._mla import npu_paged_cache_load  # noqa: F401
