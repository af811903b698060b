"""Scales a gradient's lines and columns, so that a few loud neurons do not take the whole payload."""

from torch import Tensor

HISTORY_DECAY = 0.95
LINE_POWER = 0.25  # halfway to equal lines; one gradient alone says too little to go further
FLOOR = 0.01  # of the mean energy: limits how far a quiet line or column is lifted


def balance(
    line_energy: Tensor, column_energy: Tensor, history: Tensor, whitened: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Line and column factors that bring matrices with these sums of squares to about RMS 1.

    Each argument has a row for each matrix. `history` is the running mean of the lines' relative
    energies, and its next value is returned last.
    """
    latest = line_energy / _mean(line_energy)
    history = history.lerp(latest, 1 - HISTORY_DECAY)
    lines = (history / _mean(history) + FLOOR).pow_(-LINE_POWER)
    lifted = latest * lines.square()
    # Whitening bounds every line. Without it a few lines can hold most of the energy, so they set the scale.
    lines *= (_mean(lifted) if whitened else _mean(lifted.square()) / _mean(lifted)).rsqrt()

    mean_energy = _mean(column_energy)
    relative = column_energy / mean_energy
    columns = (relative + FLOOR).rsqrt_()
    columns *= _mean(relative * columns.square()).rsqrt() * (mean_energy / line_energy.shape[1]).rsqrt()
    return lines, columns, history


def _mean(rows: Tensor) -> Tensor:
    return rows.mean(1, keepdim=True)
