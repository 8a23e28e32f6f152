"""Spares lit the imports of each command: one process makes them, and forks.

`forking.py FOLDER` serves, and puts a stand-in for each command into the folder. It ends with its standard input.
"""

import json
import os
import runpy
import select
import socket
import sys
from pathlib import Path

COMMANDS = ("pir-opt", "filecheck")
STAND_IN = """#!{python} -IS
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect({address!r})
    request = [{command!r}, os.getcwd(), dict(os.environ), sys.argv[1:]]
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
    sys.exit((server.recv(1) or [1])[0])
"""


def run(client):
    request, streams, *_ = socket.recv_fds(client, 1 << 16, 3)
    command, folder, environment, arguments = json.loads(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The server's own stream objects remember whether its files could seek.
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
    os.chdir(folder)
    os.environ.update(environment)
    sys.argv[1:] = arguments
    try:
        runpy.run_path(str(Path(sys.executable).with_name(command)), run_name="__main__")
    except SystemExit as end:
        sys.stdout.flush()
        client.send(bytes([end.code or 0]))
        os._exit(0)


def serve(folder):
    import filecheck.main  # noqa: F401

    from pir_opt import api

    api.transform(api.load(Path(__file__).parents[2] / "examples/mlp.mlir"), "backward,dist-to-dense")
    with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as server:
        for command in COMMANDS:
            (folder / command).write_text(
                STAND_IN.format(python=sys.executable, address=server.getsockname(), command=command)
            )
            (folder / command).chmod(0o700)
        print(flush=True)
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
            with server.accept()[0] as client:
                if not os.fork():
                    run(client)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
