"""Scales a gradient's lines and columns, so that a few loud neurons do not take the whole payload."""

from torch import Tensor

HISTORY_DECAY = 0.95
LINE_POWER = 0.25  # halfway to equal lines; one gradient alone says too little to go further
FLOOR = 0.01  # of the mean energy: limits how far a quiet line or column is lifted


def balance(
    line_energy: Tensor, column_energy: Tensor, history: Tensor, whitened: bool
) -> tuple[Tensor, Tensor]:
    """Line and column factors that bring a matrix with these sums of squares to about RMS 1.

    Updates `history`, the running mean of the lines' relative energies.
    """
    latest = line_energy / line_energy.mean()
    history.lerp_(latest, 1 - HISTORY_DECAY)
    usual = history / history.mean()
    lines = (usual + FLOOR).pow_(-LINE_POWER)
    lifted = latest * lines.square()
    # Whitening bounds every line. Without it a few lines can hold most of the energy, so they set the scale.
    lines *= (lifted.mean() if whitened else lifted.square().sum() / lifted.sum()).rsqrt()

    relative = column_energy / column_energy.mean()
    columns = (relative + FLOOR).rsqrt_()
    mean_square = column_energy.mean() / len(line_energy)
    columns *= (relative * columns.square()).mean().rsqrt() * mean_square.rsqrt()
    return lines, columns
