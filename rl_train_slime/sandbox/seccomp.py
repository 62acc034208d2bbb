"""Which system calls confined code may make: a short list, so that a call new to the kernel is refused too."""

import errno
import fcntl
import os
import resource
import signal
import socket
import struct
import termios
from collections.abc import Sequence

from rl_train_slime.sandbox import kernel, syscalls
from rl_train_slime.sandbox.contract import SandboxFault

# Machine: its column in the tables of numbers, and the kernel's code for it.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_FIRST_RECENT_CALL = 424
_CLONE_THREAD = 0x10000
_SOCKET_TYPE_MASK = 0xF
_EVERY_BIT = 0xFFFFFFFF
_OWN_PID = 0x7E57AB1E  # Stands in the program until a child puts its id there.

_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _MACHINE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16

Code = list[bytes]


def _instruction(operation: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, if_true, if_false, operand)


def _fail_with(code: int) -> bytes:
    return _instruction(_RETURN, 0x00050000 | code)


_ALLOW = _instruction(_RETURN, 0x7FFF0000)
_REFUSE = _fail_with(errno.EPERM)
_PRETEND = _fail_with(0)


class Filter:
    """Built once in the fork server, and enforced by each child."""

    def __init__(self, *, may_write: bool, also: syscalls.Numbers) -> None:
        machine = os.uname().machine
        if machine not in _MACHINES:
            raise SandboxFault(f"the sandbox runs on {' and '.join(_MACHINES)}, and this machine is {machine}")
        self._column, machine_code = _MACHINES[machine]
        allowed = syscalls.HARMLESS | (syscalls.CHANGING_FOLDERS if may_write else {})
        code = [
            _instruction(_LOAD, _MACHINE_OFFSET),
            _instruction(_JUMP_IF_EQUAL, machine_code, if_true=1),
            _REFUSE,
            _instruction(_LOAD, _NUMBER_OFFSET),
            *self._always(allowed | also, _ALLOW),
            # They do nothing but report success, so that copying a file in the scratch folder still works.
            *self._always(syscalls.CHANGING_METADATA, _PRETEND),
            *self._always(syscalls.LISTING_ATTRIBUTES, _fail_with(errno.ENOTSUP)),
            *self._allow_if(_file_conditions(may_write) | _process_conditions()),
            # The C library falls back to an older call only if a recent one seems absent.
            _instruction(_JUMP_IF_AT_LEAST, _FIRST_RECENT_CALL, if_false=1),
            _fail_with(errno.ENOSYS),
            _REFUSE,
        ]
        self._filter = kernel.CallFilter(code)
        self._pid_offsets = [8 * index + 4 for index, each in enumerate(code) if each[4:] == struct.pack("I", _OWN_PID)]

    def enforce(self) -> None:
        for offset in self._pid_offsets:
            struct.pack_into("I", self._filter.code, offset, os.getpid())
        self._filter.install()

    def _always(self, calls: syscalls.Numbers, action: bytes) -> Code:
        numbers = [number for pair in calls.values() if (number := pair[self._column]) is not None]
        return [*_skip_next_unless_among(numbers), action]

    def _allow_if(self, conditions: dict[str, Code]) -> Code:
        code: Code = []
        for name, condition in conditions.items():
            if (number := syscalls.CONDITIONAL[name][self._column]) is not None:
                code += [_instruction(_JUMP_IF_EQUAL, number, if_false=len(condition) + 1), *condition, _ALLOW]
        return code


def _file_conditions(may_write: bool) -> dict[str, Code]:
    def opening(flags: int) -> Code:
        if may_write:  # Landlock's first level lets a file be emptied if it is not opened for writing.
            return _none_of(flags, [os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE], mask=os.O_TRUNC | os.O_ACCMODE)
        return _one_of(flags, [os.O_RDONLY], mask=os.O_ACCMODE | os.O_TRUNC | os.O_CREAT)

    return {
        "open": opening(1),
        "openat": opening(2),
        # Other commands can signal another process. Locks could hold one up, so SQLite is only told that it has them.
        "fcntl": [
            *_load(1, _EVERY_BIT),
            *_skip_next_unless_among([fcntl.F_SETLK, fcntl.F_SETLKW]),
            _PRETEND,
            *_one_of(1, [fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD_CLOEXEC]),
        ],
        "ioctl": _one_of(1, [termios.TCGETS, termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX]),
        # asyncio needs a pair. A datagram pair could send to other addresses.
        "socketpair": _one_of(0, [socket.AF_UNIX]) + _one_of(1, [socket.SOCK_STREAM], mask=_SOCKET_TYPE_MASK),
    }


def _process_conditions() -> dict[str, Code]:
    """Threads but no processes. SIGKILL is out of the child's reach, so it always comes from outside."""
    return {
        "clone": _one_of(0, [_CLONE_THREAD], mask=_CLONE_THREAD),
        "kill": _one_of(0, [_OWN_PID]) + _none_of(1, [signal.SIGKILL]),
        "tgkill": _one_of(0, [_OWN_PID]) + _none_of(2, [signal.SIGKILL]),
        "prlimit64": _one_of(0, [0]) + _none_of(1, [resource.RLIMIT_CPU]),
    }


def _one_of(argument: int, values: Sequence[int], mask: int = _EVERY_BIT) -> Code:
    jumps = [_instruction(_JUMP_IF_EQUAL, value, if_true=len(values) - index) for index, value in enumerate(values)]
    return [*_load(argument, mask), *jumps, _REFUSE]


def _none_of(argument: int, values: Sequence[int], mask: int = _EVERY_BIT) -> Code:
    return [*_load(argument, mask), *_skip_next_unless_among(values), _REFUSE]


def _skip_next_unless_among(values: Sequence[int]) -> Code:
    last = len(values) - 1
    return [
        _instruction(_JUMP_IF_EQUAL, value, if_true=last - index, if_false=int(index == last))
        for index, value in enumerate(values)
    ]


def _load(argument: int, mask: int) -> Code:
    """Only the low half: the kernel reads no more of any argument that is checked here."""
    return [_instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument), _instruction(_AND, mask)]
