"""A folder for PYTHONPATH, in which torch_npu is a module that does nothing."""
