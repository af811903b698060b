"""What a round costs on a GPU: counted without one, and measured with one."""
