"""The MCP server that a coding agent starts: it only joins its stdin and stdout to the bridge's socket."""

import os
import socket
import sys
import threading


def main(path: str) -> None:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)

    def forward() -> None:
        while data := os.read(0, 65536):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=forward, daemon=True).start()
    while data := connection.recv(65536):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(sys.argv[1])
