"""What traffic is compared with, on the page and in the terminal alike."""

BF16_BYTES = 2


def gradient_bytes(parameters: int) -> int:
    return BF16_BYTES * parameters


def dense_bytes(parameters: int, trainer_rounds: int) -> int:
    """Sent plus received, if in each round each trainer sent one bf16 gradient and received one."""
    return 2 * gradient_bytes(parameters) * trainer_rounds
