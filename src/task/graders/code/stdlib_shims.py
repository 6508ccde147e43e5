"""Replaces the parts of the standard library that would need something outside the sandbox."""

import _thread
import contextlib
import os
import pwd
import time
from typing import Any


class Broker:
    """The client of `sandbox/broker.rs`, which runs `chmod` and `utime` in the scratch folder."""

    def __init__(self, socket_fd: int) -> None:
        self.socket_fd = socket_fd
        self.lock = _thread.allocate_lock()

    def request(
        self, action: str, values: "list[int]", path: object, dir_fd: "int | None", follow: bool
    ) -> None:
        """Sends one request about `path`, and raises `OSError` if the broker refuses it."""
        if isinstance(path, int):
            fd = os.dup(path)
        else:
            name: Any = path
            fd = os.open(name, os.O_PATH | (0 if follow else os.O_NOFOLLOW), dir_fd=dir_fd)
        line = " ".join([action, *(str(int(number)) for number in [fd, *values])])
        try:
            with self.lock:
                os.write(self.socket_fd, f"{line}\n".encode())
                status = int(os.read(self.socket_fd, 16))
        finally:
            os.close(fd)
        if status:
            raise OSError(status, os.strerror(status), path)

    def chmod(
        self, path: object, mode: int, *, dir_fd: "int | None" = None, follow_symlinks: bool = True
    ) -> None:
        self.request("chmod", [mode], path, dir_fd, follow_symlinks)

    def utime(
        self,
        path: object,
        times: "tuple[float, float] | None" = None,
        *,
        ns: "tuple[int, int] | None" = None,
        dir_fd: "int | None" = None,
        follow_symlinks: bool = True,
    ) -> None:
        if times is not None:
            values = [int(seconds // 1) * 10**9 + round(seconds % 1 * 1e9) for seconds in times]
        else:
            values = list(ns or [time.time_ns()] * 2)
        self.request("utime", values, path, dir_fd, follow_symlinks)


class SemLock:
    """Replaces `_multiprocessing.SemLock`, which needs /dev/shm. Only threads can share it."""

    RECURSIVE_MUTEX = 0
    SEM_VALUE_MAX = 2**31 - 1

    def __init__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> None:
        import threading

        self.kind, self.maxvalue, self.value = kind, maxvalue, value
        self.handle, self.name = id(self), None
        self.condition = threading.Condition()
        self.owner: int | None = None
        self.depth = 0

    def acquire(self, block: bool = True, timeout: "float | None" = None) -> bool:
        with self.condition:
            if self.kind != self.RECURSIVE_MUTEX or not self._is_mine():
                if not self.condition.wait_for(lambda: self.value > 0, timeout if block else 0):
                    return False
                self.value -= 1
                self.owner = _thread.get_ident()
            self.depth += 1
            return True

    def release(self) -> None:
        with self.condition:
            if self.value >= self.maxvalue:
                raise ValueError("semaphore or lock released too many times")
            self.depth -= 1
            if self.kind != self.RECURSIVE_MUTEX or self.depth == 0:
                self.value += 1
                self.condition.notify()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _is_mine(self) -> bool:
        return self.depth > 0 and self.owner == _thread.get_ident()

    def _count(self) -> int:
        return self.depth

    def _get_value(self) -> int:
        return self.value

    def _is_zero(self) -> bool:
        return self.value == 0


def install(socket_fd: int) -> None:
    """Patches `pwd`, `_multiprocessing` and `os`. `socket_fd` leads to the broker."""
    # /etc/passwd cannot be read, so the user is one whose home is the scratch folder.
    user = pwd.struct_passwd(("user", "x", os.getuid(), os.getgid(), "", os.getcwd(), ""))  # noqa: PTH109
    vars(pwd)["getpwuid"] = lambda _: user
    with contextlib.suppress(ImportError):
        vars(__import__("_multiprocessing"))["SemLock"] = SemLock

    broker = Broker(socket_fd)
    replacements: dict[str, Any] = {
        "chmod": broker.chmod,
        "fchmod": broker.chmod,
        "utime": broker.utime,
    }
    for name, replacement in replacements.items():
        # `shutil` looks a function up in these sets before it passes the argument.
        for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if getattr(os, name) in functions:
                functions.add(replacement)
        setattr(os, name, replacement)
