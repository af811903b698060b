"""`distro-peer service`: keep a peer running in the background."""

import argparse
import hashlib
import os
from pathlib import Path

from distro_swarm.console.homes import chosen_home, default_home
from distro_swarm.console.settings import join_settings
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.text import printable

_CARRIED = (
    "DISTRO_",
    "XDG_CONFIG_HOME",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_",
    "PATH",
)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "service",
        help="keep a peer running in the background",
        description="Runs `distro-peer join` for this user, with systemd, launchd or Task Scheduler.",
        epilog="example:\n  distro-peer service install ADDR --name attic --hours 22:00-07:00",
    )
    parser.set_defaults(join_parser=commands.choices["join"])
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    # With no prefix of its own, it leaves every flag to the parser of `join`.
    install = actions.add_parser(
        "install",
        help="start it now and at every start; takes what join takes",
        prefix_chars="\0",
        add_help=False,
    )
    install.add_argument("words", nargs="*")
    install.set_defaults(run=run_install)
    remove = actions.add_parser("remove", help="stop it for good; its home stays")
    remove.add_argument("--home", metavar="DIR", help="the one that it was installed with")
    remove.set_defaults(run=run_remove)


def _name(parser: argparse.ArgumentParser, home: Path) -> str:
    """One service for each home."""
    if home == parser.get_default("home").expanduser().resolve():
        return "distro-peer"
    return f"distro-peer-{hashlib.sha256(bytes(home)).hexdigest()[:8]}"


def run_install(args: argparse.Namespace) -> None:
    """A mistake is refused here, since nobody would see a service fail on it."""
    from distro_swarm.console.services import Job, service_named
    from distro_swarm.console.serving import network_from

    settings = join_settings(args.join_parser, args.words)
    home = settings.home.expanduser().resolve()
    seeds, is_default = (
        network_from(settings, settings.addresses).seeds,
        settings.home == default_home("peer"),
    )
    held = chosen_home(home, settings.run_name) if is_default and not seeds else home
    if not (seeds or (held / "manifest.bin").exists()):
        raise UserError("No address was given.", "Add the address from the host's `distro-peer join` line.")
    if settings.data and not settings.data.exists():
        raise UserError(f"There is no file or folder {settings.data}.", "Check the path given to --data.")
    environment = {name: value for name, value in os.environ.items() if name.startswith(_CARRIED)}
    job = Job(["join", *args.words], environment, Path.cwd())
    for text in (*job.arguments, *environment.values(), str(job.folder)):
        if any(char < " " for char in text):
            raise UserError(f"A service cannot hold the control character in {text!r:.80}.", "Leave it out.")
    service = service_named(_name(args.join_parser, home))
    try:
        outcome = service.install(job)
    except OSError as error:
        raise UserError(f"Cannot write {service.path}: {error.strerror}.", "Check that folder.") from None
    print(printable(f"Started the service {service.name}, defined in {service.path}.\n{outcome}", keep="\n"))


def run_remove(args: argparse.Namespace) -> None:
    from distro_swarm.console.services import service_named

    settings = join_settings(args.join_parser, [f"--home={args.home}"] if args.home else [])
    home = settings.home.expanduser().resolve()
    service = service_named(_name(args.join_parser, home))
    if not service.path.exists():
        raise UserError(f"No service is installed for {home}.", "Give the --home that it was installed with.")
    service.remove()
    print(printable(f"Removed the service {service.name}. Its identity and weights stay in {home}."))
