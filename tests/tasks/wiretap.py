"""Records every byte that a node sends, before the transport encrypts it."""

import os

from distro_swarm.net.fetch import replies
from distro_swarm.transport.link import Link


def record_sent_frames(folder):
    write = Link.write
    replies.pack_chunk = lambda chunk: chunk  # which is no smaller, so chunks travel as they are

    async def recording(link, frames):
        with (folder / f"{os.getpid()}.sent").open("ab") as file:
            file.write(frames)
        await write(link, frames)

    Link.write = recording
