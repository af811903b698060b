"""Where and how a model computes: devices, precision, memory modes, batch sizes and FSDP."""
