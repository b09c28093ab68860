"""A fork server, because importing torch and transformers takes most of a tiny run.

`command(words)` runs a console script or `python` in a fork of a process that has imported them,
with the caller's environment, folder and streams. The bridge is not loaded until the command loads it.
Tests about load order must not use this.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

PRELOADED = """peft transformers.models.llama.modeling_llama transformers.models.wav2vec2.modeling_wav2vec2
transformers.models.auto.image_processing_auto transformers.models.auto.tokenization_auto
transformers.models.vit.modeling_vit transformers.models.swin.modeling_swin torch._functorch.aot_autograd"""


def command(words):
    return [sys.executable, "-S", __file__, _server(), *words]


@functools.cache
def _server():
    folder = tempfile.mkdtemp(prefix="warm-")
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen(32)
        words, variables = [sys.executable, __file__, str(listener.fileno())], os.environ | {"OMP_NUM_THREADS": "1"}
        atexit.register(subprocess.Popen(words, env=variables, pass_fds=[listener.fileno()]).kill)
    return address


def _ask(address, words):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps([words, os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
        return int(server.makefile().read())


def _serve(listener):
    """Returns only in the process that is to run a command."""
    for module in PRELOADED.split():
        importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(20_000)  # as the console scripts do
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (child := os.fork()) == 0:
                return client
            client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
        client.close()


def _become(client):
    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
    (program, *words), folder, variables = json.loads(client.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:1] = ["", *variables.get("PYTHONPATH", "").split(os.pathsep)]
    importlib.invalidate_caches()
    if program != sys.executable:
        sys.argv = [shutil.which(program), *words]
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        return exec(compile(words[1], "<string>", "exec"), {"__name__": "__main__"})
    elif words[0] == "-m":
        sys.argv = words[1:]
        return runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
    return runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(_ask(sys.argv[1], sys.argv[2:]))
    _become(_serve(socket.socket(fileno=int(sys.argv[1]))))
