#!/usr/bin/env python3
"""A Backplane plugin on host memory, written from backplane.proto alone.

It needs grpcio and grpcio-tools. Check it with: backplane conform examples/python-plugin/plugin.py
"""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

sys.path.append(str(Path(__file__).resolve().parents[2] / "sdk" / "proto"))
pb, services = grpc.protos_and_services("backplane.proto")

TOTAL_MEMORY = 1 << 30
DONE = pb.Empty()


def fail(context: Any, code: int, message: str) -> None:
    context.set_trailing_metadata([("backplane-code", str(code))])
    context.abort(grpc.StatusCode.UNKNOWN, message)


def wait(reached: threading.Event, context: Any) -> None:
    """Waits until the event is set, or the host gives the call up."""
    while not reached.wait(0.005):
        if not context.is_active():
            fail(context, pb.CODE_CANCELED, "the host has left")


class Stream:
    """A thread that runs tasks in order."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[tuple[Callable[[], object], threading.Event] | None] = queue.SimpleQueue()
        self.lock = threading.Lock()
        self.end = threading.Event()  # Set once the latest task has finished.
        self.end.set()
        threading.Thread(target=self.run, daemon=True).start()

    def run(self) -> None:
        for task, finished in iter(self.tasks.get, None):
            task()
            finished.set()

    def put(self, task: Callable[[], object]) -> threading.Event:
        with self.lock:
            self.end = threading.Event()
            self.tasks.put((task, self.end))
            return self.end


class Plugin(services.PluginServicer):  # type: ignore[name-defined,misc]
    def __init__(self) -> None:
        self.memory: dict[int, memoryview] = {}
        self.streams: dict[int, Stream] = {}
        # An event's latest record, or a gate.
        self.signals: dict[int, threading.Event] = {}
        self.stopped = threading.Event()

    def view(self, region: Any) -> memoryview:
        return self.memory[region.memory][region.offset : region.offset + region.size]

    def Describe(self, request: Any, context: Any) -> Any:
        capabilities = pb.CAPABILITY_GATES | pb.CAPABILITY_STABLE_ADDRESSES
        device = pb.DeviceInfo(model="Python bytearrays", total_memory=TOTAL_MEMORY, capabilities=capabilities)
        return pb.Info(driver=sys.version.split()[0], emulation="host memory", devices=[device])

    def Ping(self, request: Any, context: Any) -> Any:
        return DONE

    Open = Close = Ping

    def Submit(self, batches: Any, context: Any) -> Iterator[Any]:
        context.add_callback(self.stopped.set)
        issued = 0
        for batch in batches:
            for command in batch.commands:
                self.issue(command)
            issued += len(batch.commands)
            yield pb.Progress(issued=issued)

    def issue(self, command: Any) -> None:
        match command.WhichOneof("op"):
            case "copy":
                dst, src = self.view(command.copy.dst), self.view(command.copy.src)
                self.streams[command.stream].put(lambda: dst.__setitem__(slice(None), src))
            case "fill":
                dst, width = self.view(command.fill.dst), command.fill.width
                pattern = command.fill.pattern.to_bytes(4, "little")[:width]
                self.streams[command.stream].put(lambda: dst.__setitem__(slice(None), pattern * (len(dst) // width)))
            case "new_event":
                self.signals[command.new_event.event] = threading.Event()
                self.signals[command.new_event.event].set()
            case "destroy_event":
                del self.signals[command.destroy_event]
            case "record_event":
                self.signals[command.record_event] = self.streams[command.stream].end
            case "wait_event":
                self.streams[command.stream].put(self.signals[command.wait_event].wait)
            case "destroy_stream":
                self.streams.pop(command.stream).tasks.put(None)

    def Alloc(self, request: Any, context: Any) -> Any:
        if request.size > TOTAL_MEMORY:
            fail(context, pb.CODE_OUT_OF_MEMORY, f"{request.size} bytes")
        self.memory[request.memory] = memoryview(bytearray(request.size))
        return DONE

    def Free(self, request: Any, context: Any) -> Any:
        del self.memory[request.handle]
        return DONE

    def Write(self, request: Any, context: Any) -> Any:
        dst = self.view(request.dst)
        wait(self.streams[request.stream].put(lambda: dst.__setitem__(slice(None), request.data)), context)
        return DONE

    def Read(self, request: Any, context: Any) -> Any:
        src, data = self.view(request.src), bytearray()
        wait(self.streams[request.stream].put(lambda: data.extend(src)), context)
        return pb.ReadResponse(data=bytes(data))

    def NewStream(self, request: Any, context: Any) -> Any:
        self.streams[request.stream] = Stream()
        return DONE

    def QueryStream(self, request: Any, context: Any) -> Any:
        return pb.QueryResponse(done=self.streams[request.handle].end.is_set())

    def SyncStream(self, request: Any, context: Any) -> Any:
        wait(self.streams[request.handle].end, context)
        return DONE

    def QueryEvent(self, request: Any, context: Any) -> Any:
        return pb.QueryResponse(done=self.signals[request.handle].is_set())

    def SyncEvent(self, request: Any, context: Any) -> Any:
        wait(self.signals[request.handle], context)
        return DONE

    def Hold(self, request: Any, context: Any) -> Any:
        self.signals[request.handle] = threading.Event()
        self.streams[request.stream].put(self.signals[request.handle].wait)
        return DONE

    def Release(self, request: Any, context: Any) -> Any:
        self.signals.pop(request.handle).set()
        return DONE


def main() -> None:
    if "BACKPLANE_PLUGIN" not in os.environ:
        sys.exit(__doc__)
    plugin, server = Plugin(), grpc.server(ThreadPoolExecutor(max_workers=1024))
    services.add_PluginServicer_to_server(plugin, server)
    socket = Path(os.environ["PLUGIN_UNIX_SOCKET_DIR"]) / "socket"
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    print(f"1|1|unix|{socket}|grpc", flush=True)
    plugin.stopped.wait()
    server.stop(None)


if __name__ == "__main__":
    main()
