import os
import socket

from suite.trace.channel import send_at_once


def test_only_the_ports_own_sockets_are_hurried_and_none_stops_blocking():
    with (
        socket.create_server(("127.0.0.1", 0)) as store,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.create_connection(store.getsockname()) as client,
        store.accept()[0] as served,
    ):
        socket.setdefaulttimeout(5)
        try:
            send_at_once(store.getsockname()[1])
        finally:
            socket.setdefaulttimeout(None)
        sockets = client, served, other
        assert [bool(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)) for each in sockets] == [1, 1, 0]
        assert all(os.get_blocking(each.fileno()) for each in sockets)
