"""A made-up next release: today's source, changed by the recipe in docs/developing.md."""

import ast
import shutil

from msgspec.structs import replace

from distro_swarm import __version__
from distro_swarm.protocol.release import THIS_RELEASE
from tests.compatibility import sources

NEXT = THIS_RELEASE._replace(minor=THIS_RELEASE.minor + 1)
FIELD = f"    made_up: Annotated[int, {NEXT!r}] = 0\n"
MESSAGE = 'class MadeUp(Struct, frozen=True, tag="made-up"):\n    number: int\n\n\n'


def _edit(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def _add_field(path, class_name):
    lines = path.read_text().splitlines(keepends=True)
    (struct,) = [node for node in ast.parse("".join(lines)).body if getattr(node, "name", "") == class_name]
    lines.insert(max(node.end_lineno for node in struct.body if isinstance(node, ast.AnnAssign)), FIELD)
    path.write_text("from .release import Release\n" + "".join(lines))


def write(folder):
    for package, path in sources.PACKAGES.items():
        shutil.copytree(sources.ROOT / path, folder / package)
    _edit(folder / "distro_swarm" / "__init__.py", __version__, f"{NEXT.major}.{NEXT.minor}.0")
    protocol = folder / "distro_swarm" / "protocol"
    _add_field(protocol / "messages.py", "Head")
    _add_field(protocol / "records.py", "Update")
    _add_field(protocol / "manifest.py", "Rules")
    _edit(protocol / "messages.py", "_KnownMessage = ", MESSAGE + "_KnownMessage = MadeUp | ")


def _note_news(_, event, now):
    message = getattr(event, "message", None)
    if type(message).__name__ in ("MadeUp", "Unknown") or getattr(message, "made_up", 0):
        sources.note(f"received {type(message).__name__}")


def use(folder=None):
    """The node notes what it receives of the additions. With a folder, it also sends them all it can."""
    sources.use(folder)
    sources.run_before("core.core", "Core.handle", _note_news)
    if not folder:
        return
    from distro_swarm.net.neighbours import Neighbours
    from distro_swarm.protocol import identity, messages, records

    send, sign, manifests = Neighbours.send, identity.Identity.sign, []

    def send_more(neighbours, peer, item):
        if isinstance(item, messages.Head):
            item = replace(item, made_up=1)
            send(neighbours, peer, messages.MadeUp(2))
        send(neighbours, peer, item)

    def sign_more(signer, record):
        if isinstance(record, records.Update):
            record = replace(record, made_up=3).as_of(manifests[0].release)
        return sign(signer, record)

    sources.run_before(
        "core.core", "Core.__init__", lambda _, manifest, *__, **___: manifests.append(manifest)
    )
    Neighbours.send, identity.Identity.sign = send_more, sign_more
