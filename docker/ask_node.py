"""Asks a node's dashboard for the run's join address, and fails if it does not answer.

Usage: ask_node.py [HOST:PORT]. Without one it asks this container's node, as a health check.
"""

import http.client
import json
import os
import sys


def main() -> None:
    port = os.environ.get("DISTRO_DASHBOARD", "").rpartition(":")[2]
    place = sys.argv[1] if len(sys.argv) > 1 else f"127.0.0.1:{port if port.isdecimal() else 8337}"
    try:
        connection = http.client.HTTPConnection(place, timeout=8)
        connection.request("GET", "/api/stats")
        command = json.load(connection.getresponse())["run"]["join"]
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"No dashboard answers at {place}: {error}. The node is starting, paused or stuck.")
    print(command.split()[2] if command else "")


if __name__ == "__main__":
    main()
