"""The words in which kernels report faults, and which caller each fault is raised in.

Each thread's kernels have a word of their own. A captured kernel may be replayed by any thread, so
all graphs share one more.
"""

import atexit
import collections
import contextlib
import ctypes
import mmap
import multiprocessing.util
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable

import torch

GRAPHS = 0  # the index of their word
_WORDS = 8192

# Pages of their own, since GPU runtimes pin and map whole pages. Private, so a fork gets its own.
words = (ctypes.c_uint64 * _WORDS).from_buffer(mmap.mmap(-1, 8 * _WORDS, flags=mmap.MAP_PRIVATE))

# Set by the first module to load: clears a word, and returns the error that it stood for.
take: Callable[[int], Exception | None] | None = None
gpus: set[torch.device] = set()  # those that have run an op

# An ended thread's kernels may still be running, so its word is the last to be given out again.
_unused = collections.deque(range(1, _WORDS))
_ended: collections.deque[int] = collections.deque()


class _Caller:
    """A thread that has called an op."""

    def __init__(self) -> None:
        if not _unused and not _ended:
            raise RuntimeError(f"aiter_like serves at most {_WORDS - 1} threads at once")
        self.word = (_unused or _ended).popleft()
        _print(self.word)
        weakref.finalize(self, _ended.append, self.word).atexit = False


_thread = threading.local()
_capturers: weakref.WeakSet[_Caller] = weakref.WeakSet()


def _caller() -> _Caller:
    if not hasattr(_thread, "caller"):
        _thread.caller = _Caller()
    caller: _Caller = _thread.caller
    return caller


def own_word() -> int:
    return _caller().word


def note_capture() -> None:
    _capturers.add(_caller())


def _raise(word: int, note: str) -> None:
    if words[word] and take and (error := take(word)):
        raise type(error)(f"{error} ({note})")


def raise_before(op: str) -> None:
    """Raises the calling thread's fault in place of a call of `op`."""
    not_run = f"this call of {op} has not run"
    _raise(own_word(), f"found by an earlier call's kernel; {not_run}")
    if _caller() in _capturers or not _capturers:
        _raise(GRAPHS, f"found in a graph's replay; {not_run}")
    elif words[GRAPHS]:
        warnings.warn(
            "aiter_like: a kernel found a fault in the replay of a graph that another thread "
            "captured. aiter_like.synchronize() raises it",
            RuntimeWarning,
            stacklevel=1,
        )


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Waits for a GPU's work (default: the current one), then raises a fault that a kernel left.

    A kernel that finds an index past its table skips that token and reports a fault. That becomes
    an `IndexError` here or in the same thread's next op call, whichever comes first, and only
    once. Faults from graphs and from threads that have ended are raised here in any thread.
    """
    is_cpu = not isinstance(device, int | None) and torch.device(device).type == "cpu"
    if torch.cuda.is_initialized() and not is_cpu:
        torch.cuda.synchronize(device)
    _raise(own_word(), "found by an earlier call's kernel")
    _raise(GRAPHS, "found in a graph's replay")
    for word in _ended.copy():
        _raise(word, "found by a kernel of a thread that has ended")


def _print(word: int) -> None:
    if words[word] and take and (error := take(word)):
        print(f"aiter_like: never raised: {type(error).__name__}: {error}", file=sys.stderr)


@atexit.register
def _print_pending() -> None:
    for gpu in gpus.copy():
        with contextlib.suppress(RuntimeError):  # a GPU that has failed runs nothing more
            torch.cuda.synchronize(gpu)
    for word in range(_WORDS):
        _print(word)


def _forget_the_parent() -> None:
    ctypes.memset(words, 0, ctypes.sizeof(words))
    gpus.clear()


def _print_when_a_worker_ends(_: object) -> None:
    """A forked `multiprocessing` worker skips `atexit`."""
    multiprocessing.util.Finalize(None, _print_pending, exitpriority=0)


os.register_at_fork(after_in_child=_forget_the_parent)
_print_when_a_worker_ends(words)
multiprocessing.util.register_after_fork(words, _print_when_a_worker_ends)
