"""Keeps the servers of a process on one address, whether Paddle or Python opens them.

Paddle's store binds every interface from C++, whatever it is told, and admits anyone. A network namespace would cut a
script off from its data, and needs a privilege. But a library calls `listen` through a slot that the loader fills, and
the process may write there. So each slot is pointed at a function that first moves the socket to the allowed address.
Clients never call `listen`, and are left alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import ipaddress
import mmap
import os
import re
import socket
import struct
from collections.abc import Iterator

LIBC = ctypes.CDLL(None, use_errno=True)
LISTEN = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, use_errno=True)
GUARDED = re.compile(rb"^$|/(libpython|_socket|libpaddle|libphi)[^/]*$")
"""The interpreter has no name. NCCL and its like listen from threads for which Python's lock may never come free."""
INTERFACE_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "BKCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"
"""Without its own, each would choose by the host name."""
KEPT_OPTIONS = (
    (socket.SOL_SOCKET, socket.SO_REUSEADDR),
    (socket.SOL_SOCKET, socket.SO_REUSEPORT),
    (socket.IPPROTO_TCP, socket.TCP_NODELAY),
)
SIOCGIFADDR, RTLD_DI_LINKMAP = 0x8915, 2
DT_PLTRELSZ, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_JMPREL = 2, 5, 6, 7, 8, 23
DT_RELACOUNT = 0x6FFFFFF9
ENTRY_BYTES = 24
"""Of a symbol, and of a relocation, in 64-bit ELF."""


def confine(host: str, interface: str | None = None) -> None:
    """From now on, a server of this process or its forks that asks for every address is given `host`."""
    guard().host = host
    guard().enter_libraries()
    if interface := interface or ("lo" if _is_loopback(host) else None):
        os.environ.update(dict.fromkeys(INTERFACE_VARIABLES, interface))
    elif interface := _interface_of(host):
        os.environ.update({name: interface for name in INTERFACE_VARIABLES if name not in os.environ})


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _interface_of(host: str) -> str | None:
    with socket.socket() as asking:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                if socket.inet_ntoa(fcntl.ioctl(asking, SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24]) == host:
                    return name
    return None


class ListenGuard:
    def __init__(self) -> None:
        self.host = "127.0.0.1"
        self._original = LIBC.listen
        self._replacement = LISTEN(self._listen)
        self._entered: set[bytes] = set()

    def enter_libraries(self) -> None:
        for library in _libraries():
            if library.name not in self._entered and GUARDED.search(library.name):
                self._entered.add(library.name)
                for slot in _slots(library, b"listen"):
                    page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
                    if LIBC.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
                        raise OSError(ctypes.get_errno(), f"The servers of {library.name!r} cannot be confined")
                    ctypes.c_void_p.from_address(slot).value = ctypes.cast(self._replacement, ctypes.c_void_p).value

    def _listen(self, descriptor: int, backlog: int) -> int:
        try:
            self._move(descriptor)
        except OSError as error:
            ctypes.set_errno(error.errno or 0)
            return -1
        return self._original(descriptor, backlog)

    def _move(self, descriptor: int) -> None:
        """A socket cannot be bound twice, so a new one takes its descriptor and its port."""
        blocking = os.get_blocking(descriptor)
        with socket.socket(fileno=os.dup(descriptor)) as old:
            os.set_blocking(descriptor, blocking)  # a default timeout, which a script may set, has just changed it
            if old.family not in (socket.AF_INET, socket.AF_INET6):
                return
            address, port = old.getsockname()[:2]
            # Across nodes, the interface that was named may have another address than `host`.
            if _is_loopback(address) or not (_is_loopback(self.host) or ipaddress.ip_address(address).is_unspecified):
                return
            options = [(*option, old.getsockopt(*option)) for option in KEPT_OPTIONS]
            only_ipv6 = old.family == socket.AF_INET6 and old.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        with socket.socket(socket.AF_INET6 if only_ipv6 else socket.AF_INET) as new:
            for option in options:
                new.setsockopt(*option)
            os.dup2(new.fileno(), descriptor, os.get_inheritable(descriptor))
            os.set_blocking(descriptor, blocking)
            new.bind(("::1" if only_ipv6 else self.host, port))


guard = functools.cache(ListenGuard)


class LinkMap(ctypes.Structure):
    """The public part of `struct link_map`, from <link.h>."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.POINTER(ctypes.c_size_t)),
        ("next", ctypes.c_size_t),
    )


def _libraries() -> Iterator[LinkMap]:
    first = ctypes.c_size_t()
    LIBC.dlinfo(ctypes.c_void_p(LIBC._handle), RTLD_DI_LINKMAP, ctypes.byref(first))
    address = first.value
    while address:
        yield (library := LinkMap.from_address(address))
        address = library.next


def _slots(library: LinkMap, function: bytes) -> Iterator[int]:
    """Where the loader put the address of a function that the library calls."""
    tags: dict[int, int] = {}
    for index in range(0, 2**16, 2):
        if not library.dynamic[index]:
            break
        tags[library.dynamic[index]] = library.dynamic[index + 1]

    def at(tag: int) -> int:
        return tags[tag] + (library.base if tags[tag] < library.base else 0)  # the loader leaves some relative

    names, symbols = at(DT_STRTAB), at(DT_SYMTAB)
    nameless = tags.get(DT_RELACOUNT, 0) * ENTRY_BYTES
    for table, size, skipped in (DT_JMPREL, DT_PLTRELSZ, 0), (DT_RELA, DT_RELASZ, nameless):
        entries = ctypes.string_at(at(table) + skipped, tags[size] - skipped) if table in tags else b""
        used = memoryview(entries).cast("I")[3::6].tolist()
        known = memoryview(ctypes.string_at(symbols, (max(used, default=0) + 1) * ENTRY_BYTES))
        # Paddle's libraries define most of their symbols themselves, and reading every name takes a second.
        undefined = (symbol for symbol, section in enumerate(known.cast("H")[3::12].tolist()) if not section)
        wanted = {each for each in undefined if ctypes.string_at(names + known.cast("I")[6 * each]) == function}
        for entry in (entry for entry, symbol in enumerate(used) if symbol in wanted) if wanted else ():
            yield library.base + struct.unpack_from("<Q", entries, entry * ENTRY_BYTES)[0]
