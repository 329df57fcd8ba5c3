"""Runs the user's tools and environments in worker processes, so that a crash or a hang does not stop the trainer.

The trainer starts one server process, which imports the user's code once and forks a worker on request. A fork takes
milliseconds and shares the server's memory, whereas a new interpreter would import everything again. This module does
not import torch, so the server is only as large as the user's code makes it. Python's own fork server is not used,
because a process has only one, and it runs the trainer's main script again.
"""

import asyncio
import contextlib
import functools
import gc
import inspect
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle
import psutil

from flatlm.common import named
from flatlm.common.errors import RunError, first_line
from flatlm.common.seeding import seeded

GRACE_SECONDS = 2  # how long a worker has to respond to an interrupt, or to clean up, before it is killed
# A scheduler sends these to every process of a job. The trainer then finishes its step, for which it needs the tools.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")


class ToolError(Exception):
    """The user's code raised, timed out or ended its process. The model is told `text`, without an exception's name."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text or message


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Start one loop for all calls, since a client may be bound to it. It has a thread, as a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited(result: Any) -> Any:
    """Return the result of a function that may be async."""

    async def finish() -> Any:
        try:
            return await result
        except SystemExit as error:  # This would end the loop.
            raise RuntimeError(str(error)) from None

    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(finish(), event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # The coroutine is still running if the wait was interrupted.


def accepted(function: Callable[..., Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Return the columns that `function` takes. One named `self` would collide with a method's first argument."""
    if not inspect.isfunction(function):
        columns = {name: values for name, values in columns.items() if name != "self"}
    return {name: values for name, values in columns.items() if named.takes(function, name)}


class Host:
    """Holds the user's functions and an instance of their environment. Its methods are what a worker can be asked.

    Under rollout.tool_timeout=null it stands in for a ToolWorker, and so runs the requests in the trainer itself.
    """

    is_lost = has_timed_out = False

    def __init__(self, environment: Any, *tools: Any) -> None:
        """Import what the config names. The server is sent a notebook's tools as objects, not as names."""

        def find(name: Any, key: str) -> Any:
            with contextlib.chdir(os.getcwd()):  # The user's file may change the working directory.
                return named.find(name, key) if isinstance(name, str) else name

        self.functions = {tool.__name__: tool for tool in (find(name, "an entry of rollout.tools") for name in tools)}
        self.factory = find(environment, "rollout.environment")

    def close(self) -> None:
        """Do nothing, since there is no process to end."""

    def ask(self, seed: str, request: str, *args: Any) -> Any:
        try:
            with seeded(seed):
                return getattr(self, request)(*args)
        except (Exception, SystemExit) as error:  # A tool that runs the model's code may meet exit().
            raise ToolError(first_line(error), str(error) or type(error).__name__) from None

    def build(self) -> type:
        self.environment = awaited(self.factory())
        return type(self.environment)

    def reset(self, row: dict[str, Any]) -> Any:
        return self.method("reset", (), accepted(self.environment.reset, row))

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        tool = self.functions[name] if name in self.functions else getattr(self.environment, name)
        return str(awaited(tool(**arguments)))

    def attribute(self, name: str) -> tuple[str, Any]:
        """Return whether the environment's attribute is a `method`, a `value` or `missing`, and its value."""
        try:
            value = getattr(self.environment, name)
        except AttributeError:
            return "missing", None
        return ("method", None) if inspect.ismethod(value) else ("value", value)

    def method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return awaited(getattr(self.environment, name)(*args, **kwargs))


class ToolWorker:
    """The trainer's end of one worker process. The process is forked by the first request."""

    def __init__(self, server: "Server") -> None:
        self.server, self.pid = server, 0
        self.is_lost = self.has_timed_out = False  # A lost worker's process has ended.

    def ask(self, seed: str, request: str, *args: Any) -> Any:
        """Call a method of the worker's Host. After a timeout, it is interrupted, and killed if that does not help."""
        if self.is_lost:
            raise ToolError("An earlier call ended the process.")
        if not self.pid:
            self.connection, theirs = Pipe()
            with theirs:
                self.pid = self.server.ask(0, theirs.fileno())
        try:
            self.connection.send((seed, request, args))
            if self.connection.poll(self.server.timeout):
                if isinstance(answer := self.connection.recv(), ToolError):
                    raise answer
                return answer
        except (EOFError, ConnectionError):
            raise ToolError(f"The process ended with status {self.close()}.") from None
        self.has_timed_out, has_answered = True, False
        os.kill(self.pid, signal.SIGUSR2)
        with contextlib.suppress(EOFError, ConnectionError):
            has_answered = self.connection.poll(GRACE_SECONDS) and bool(self.connection.recv_bytes())
        if not has_answered:
            self.close()
        raise ToolError(f"Timed out after {self.server.timeout:g} seconds.")

    def close(self) -> int | None:
        """Kill the process and those that it started, and return its exit status."""
        if self.is_lost or not self.pid:
            return None
        self.is_lost = True
        with self.connection:
            return self.server.ask(self.pid)


class Server:
    """The trainer's end of the process that forks the workers. They all end when the trainer does, even by a kill."""

    def __init__(self, names: list[Any], timeout: float) -> None:
        import resource  # Windows lacks this module.

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each worker takes a file, and 1,024 is a usual limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_240)), hard))
        self.timeout, self.lock = timeout, threading.Lock()
        self.socket, theirs = socket.socketpair()
        for end in (self.socket, theirs):
            end.setblocking(True)  # The user's code may have called socket.setdefaulttimeout.
        # OpenMP's threads do not survive a fork. A fixed hash seed keeps the order of a set the same on resume.
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                start_new_session=True,  # Ctrl-C then reaches only the trainer.
            )
        self.close = weakref.finalize(self, end_server, self.socket, self.process)
        # The server cannot import what a notebook or a script has defined, so that is sent to it.
        sent = [named.find(name, "a tool") if name and name.startswith("__main__:") else name for name in names]
        assert self.process.stdin
        with self.process.stdin as file:
            cloudpickle.dump(sent, file)

    def ask(self, pid: int, *files: int) -> int:
        """Given a pid, kill that worker and return its exit status. Given 0 and a socket, return a new one's pid."""
        with self.lock, contextlib.suppress(OSError):
            socket.send_fds(self.socket, [b"%d" % pid], files)
            if answer := self.socket.recv(32):
                return int(answer)
        raise RunError("the process that starts the tools has ended. Check rollout.tools and rollout.environment")


def end_server(ours: socket.socket, process: subprocess.Popen[bytes]) -> None:
    ours.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5 * GRACE_SECONDS)
    process.kill()  # A thread of the user's code may keep it alive.


def work(connection: Connection, host: Host, lifeline: int) -> None:
    """Answer the trainer's requests, in a worker, until the server closes the other end of the pipe `lifeline`."""
    is_busy, as_built = False, None

    def interrupt(number: int, frame: object) -> None:
        if is_busy:
            raise KeyboardInterrupt

    def detach() -> None:
        """Keep a process that a tool forks from answering in the worker's place, and let it be terminated as usual."""
        connection.close()
        for name in STOP_SIGNALS:
            signal.signal(getattr(signal, name), signal.SIG_DFL)

    os.register_at_fork(after_in_child=detach)
    signal.signal(signal.SIGUSR2, interrupt)
    while lifeline not in wait([connection, lifeline]):
        seed, request, args = connection.recv()
        if request == "reset":  # Undo what the last episode did to the process.
            as_built = as_built or (os.getcwd(), dict(os.environ), sys.stdout, sys.stderr)
            folder, variables, sys.stdout, sys.stderr = as_built
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(variables)
        if torch := sys.modules.get("torch"):  # Without a seed, every fork would draw the same numbers.
            torch.default_generator.manual_seed(zlib.crc32(seed.encode()))
        try:
            is_busy = True
            answer = cloudpickle.dumps(host.ask(seed, request, *args))
            is_busy = False
        except BaseException as error:  # This includes an interrupt, and a value that cannot be pickled.
            is_busy = False
            answer = cloudpickle.dumps(error if isinstance(error, ToolError) else ToolError(first_line(error)))
        connection.send_bytes(answer)


def kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def serve(descriptor: int) -> None:
    """Fork and kill workers as `Server.ask` requests, until the trainer closes its end of this socket or dies."""
    trainer = socket.socket(fileno=descriptor)
    for name in (*STOP_SIGNALS, "SIGUSR2"):
        signal.signal(getattr(signal, name), lambda *_: None)  # A tool's subprocesses would inherit SIG_IGN.
    with seeded(0):  # A file's top level may draw random numbers. This also imports numpy.random once for all workers.
        host = Host(*cloudpickle.load(sys.stdin.buffer))
    gc.freeze()  # Otherwise, collecting garbage in a worker would copy the server's memory.
    workers: set[int] = set()
    lifeline, held_end = os.pipe()
    with contextlib.suppress(ConnectionError):
        while (request := socket.recv_fds(trainer, 32, 1))[0]:
            if pid := int(request[0]):
                kill(pid)
                workers.remove(pid)
                trainer.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            [file] = request[1]
            os.set_inheritable(file, False)
            if not (pid := os.fork()):
                try:
                    trainer.close()
                    os.close(held_end)
                    work(Connection(file), host, lifeline)
                finally:  # The trainer has gone, so let the environment release what it holds.
                    host.environment = None
                    gc.collect()
                    os._exit(1)
            os.setpgid(pid, pid)  # Killing this process group also ends the processes that the worker starts.
            os.close(file)
            workers.add(pid)
            trainer.send(b"%d" % pid)
    os.close(held_end)
    for pid in workers:
        os.kill(pid, signal.SIGUSR2)
    psutil.wait_procs([psutil.Process(pid) for pid in workers], GRACE_SECONDS)
    for pid in workers:
        kill(pid)
