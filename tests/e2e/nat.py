"""A TCP relay on loopback that can forget its connections, as a NAT or a firewall forgets idle ones."""

import contextlib
import selectors
import socket
import threading


class Nat(contextlib.ExitStack):
    def __init__(self, target_port):
        super().__init__()
        self._target, self._lock, self._is_closing = ("127.0.0.1", target_port), threading.Lock(), False
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        self._selector = self.enter_context(selectors.DefaultSelector())
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._other_end = {}
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def forget(self):
        """Both ends of each connection stay open, and nothing passes. Returns how many there were."""
        with self._lock:
            ends, self._other_end = self._other_end, {}
            for end in ends:
                self._selector.unregister(end)
        return len(ends) // 2

    def __exit__(self, *error):
        self._is_closing = True
        self._thread.join()
        return super().__exit__(*error)

    def _relay(self):
        while not self._is_closing:
            for key, _ in self._selector.select(0.05):
                with self._lock:
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.fileobj in self._other_end:
                        self._pass_on(key.fileobj)

    def _accept(self):
        near = self.enter_context(self._listener.accept()[0])
        far = self.enter_context(socket.create_connection(self._target))
        self._other_end |= {near: far, far: near}
        for end in (near, far):
            self._selector.register(end, selectors.EVENT_READ)

    def _pass_on(self, end):
        with contextlib.suppress(ConnectionError):
            if data := end.recv(1 << 16):
                self._other_end[end].sendall(data)
                return
        for each in (end, self._other_end[end]):
            del self._other_end[each]
            self._selector.unregister(each)
            each.close()
