"""All that differs between cpu, cuda and npu, and between one machine and the next."""
