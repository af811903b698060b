"""The run file: a short TOML file from which a run is built. docs/run-file.md lists every key."""

from .reading import load_run_file
from .settings import RunFile
from .writing import write_run_file

__all__ = ["RunFile", "load_run_file", "write_run_file"]
