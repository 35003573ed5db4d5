"""One instance of QuickJS, driven through the exports of the `quickjs-rs` build.

The package's own Python makes a store that nothing can limit, so it is not used. A value inside is
known by a handle, which is the address of a box that holds it. The memory is hostile: a bug in
QuickJS would let the code write anything there.
"""

import ctypes
import json
import struct
from collections.abc import Callable, Mapping
from typing import Any, cast

import wasmtime
from wasmtime import _ffi as ffi
from wasmtime._func import enter_wasm

from hutch._backends.wasm.quickjs_build import HOOK_SLOT

_BOX = struct.Struct("<ii8xI")  # payload, tag, and the runtime's address
_INTEGER, _OBJECT = 0, -1
# Offsets in QuickJS's JSRuntime.
_INTERRUPT_HANDLER = 160
_REJECTION_TRACKER = 180
_ADDRESS = 0xFFFFFFFF
_BAD_CALL_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OSError, struct.error)


class Handle(int):
    """A reference to an object in QuickJS's memory."""


class QuickJSFatalError(Exception):
    """QuickJS cannot continue: it is out of memory, or the code has corrupted hutch's state."""


class QuickJS:
    """`services` become the methods of the object that `start` hands to its program.

    They take integers, strings and handles, and return text, bytes, a handle or plain JSON values.
    """

    def __init__(self, store: wasmtime.Store, module: wasmtime.Module) -> None:
        self._store = store
        self._services: Mapping[str, Callable[..., object]] = {}
        self._hooks: dict[str, int] = {}
        linker = wasmtime.Linker(store.engine)
        linker.define_wasi()
        store.set_wasi(wasmtime.WasiConfig())  # only the clock and random numbers
        for name, arity, function in (
            ("host_call", 5, self._serve),
            ("host_interrupt", 0, lambda: 0),
            ("host_module_normalize", 5, self._resolve_import),
            ("host_module_load", 3, self._load_import),
        ):
            linker.define_func("env", name, _signature("i32 " * arity, "i32"), function)
        self._exports = cast(Any, linker.instantiate(store, module).exports(store))
        self._memory: wasmtime.Memory = self._exports["memory"]
        # The engine's memories neither move nor shrink.
        self._base = ctypes.addressof(self._memory.data_ptr(store).contents)
        self._size = 0
        self._functions: dict[str, tuple[Any, int]] = {}

    def start(self, source: str, services: Mapping[str, Callable[..., object]]) -> None:
        """`source` is a function that takes the services and returns its hooks."""
        self._services = services
        self._out = self._allocate(bytes(12))
        self._undefined = self._export("new_undefined")
        self._hooks["start"] = self._result("eval_code", *self._text(source))
        offered = self._export("new_object")
        for name in services:
            key = self._text(name)
            self._export("set_prop", offered, *key, self._export("new_function", *key))
        hooks = self.call("start", Handle(offered))
        for name in ("turn", "resolve", "load", "rejected"):
            self._hooks[name] = self._result("get_prop", hooks, *self._text(name))
        self._install_tracker()

    def call(self, hook: str, *args: object) -> int:
        """Returns a handle that the caller must free."""
        handles = [each if isinstance(each, Handle) else self._new(each) for each in args]
        argv = self._allocate(struct.pack(f"<{len(args)}I4x", *handles))
        result = self._result("call_function", self._hooks[hook], self._undefined, argv, len(args))
        self._export("qjs_free", argv, 4 * len(args) + 4)
        for handle in handles:
            if not isinstance(handle, Handle):
                self._export("free_value", handle)
        return result

    def run_once(self) -> None:
        while self._export("execute_pending_jobs"):
            pass
        self._export("free_value", self.call("turn"))

    def bytes_of(self, array: Handle) -> bytes:
        """The contents of a Uint8Array."""
        if self._export("get_typed_array_buffer", array, self._out, self._out + 4, self._out + 8):
            raise QuickJSFatalError
        return self._take_buffer()

    def promise_state(self, promise: Handle) -> int:
        return self._result("promise_state", promise)

    def promise_result(self, promise: Handle) -> Handle:
        self._export("promise_result", promise, self._out)  # a rejection counts as a failure
        return Handle(self._word(self._out))

    def _install_tracker(self) -> None:
        boxes = [Handle(self._export("new_undefined")) for _ in range(2)]

        def track(context: int, promise: int, reason: int, handled: int, opaque: int) -> None:
            for box, value in zip(boxes, (promise, reason), strict=True):
                self._write(box, struct.pack("<q", value))  # borrowed: these are never freed
            self._export("free_value", self.call("rejected", *boxes, bool(handled)))

        tracker = wasmtime.Func(self._store, _signature("i32 i64 i64 i32 i32", ""), track)
        self._exports["table"].set(self._store, HOOK_SLOT, tracker)
        *_, runtime = _BOX.unpack(self._read(self._undefined, _BOX.size))
        self._write(runtime + _REJECTION_TRACKER, struct.pack("<I", HOOK_SLOT))
        # The timeout is enforced from outside, so polling the host would only slow every loop.
        self._write(runtime + _INTERRUPT_HANDLER, bytes(4))

    def _serve(self, name: int, length: int, this: int, count: int, argv: int) -> int:
        try:
            service = self._services[self._read(name, length).decode()]
            handles = struct.unpack(f"<{count}I", self._read(argv, 4 * count))
            answer = service(*map(self._argument, handles))
        except _BAD_CALL_ERRORS as error:
            raise QuickJSFatalError from error
        return _signed(answer if isinstance(answer, Handle) else self._new(answer))

    def _resolve_import(self, base: int, base_size: int, name: int, size: int, out: int) -> int:
        names = (self._read(base, base_size), self._read(name, size))
        return self._ask("resolve", out, *names)

    def _load_import(self, name: int, size: int, out: int) -> int:
        return self._ask("load", out, self._read(name, size))

    def _ask(self, hook: str, size_out: int, *names: bytes) -> int:
        """A hook's answer in the module loader's format: text, or nothing."""
        handle = self.call(hook, *(name.decode(errors="replace") for name in names))
        answer = self._argument(handle)
        self._export("free_value", handle)
        if not isinstance(answer, str):
            return 0
        address, size = self._text(answer)
        self._write(size_out, struct.pack("<I", size))
        return _signed(address)

    def _argument(self, handle: int) -> int | str:
        payload, tag = struct.unpack("<ii", self._read(handle, 8))
        if tag == _INTEGER:
            return int(payload)
        if tag == _OBJECT:
            return Handle(handle)
        if self._export("get_string", handle):
            raise QuickJSFatalError
        return self._take_buffer().decode(errors="replace")

    def _new(self, value: object) -> int:
        if value is None:
            return self._export("new_undefined")
        if isinstance(value, str):
            buffer = self._text(value)
            handle = self._export("new_string", *buffer)
        elif isinstance(value, bytes):
            buffer = self._allocate(value), len(value)
            handle = self._result("new_uint8array", *buffer)
        else:
            buffer = self._text(json.dumps(value))
            handle = self._result("new_from_json", *buffer)
        self._export("qjs_free", *buffer)
        if not handle:
            raise QuickJSFatalError
        return handle

    def _text(self, text: str) -> tuple[int, int]:
        data = text.encode(errors="replace")
        return self._allocate(data), len(data)

    def _allocate(self, data: bytes) -> int:
        address = self._export("qjs_alloc", len(data))
        if data and not address:
            raise QuickJSFatalError
        self._write(address, data)
        return address

    def _take_buffer(self) -> bytes:
        data = self._read(self._export("qjs_last_ptr"), self._export("qjs_last_len"))
        self._export("qjs_result_free")
        return data

    def _result(self, name: str, *args: int) -> int:
        if self._export(name, *args, self._out):
            raise QuickJSFatalError
        return self._word(self._out)

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, 4), "little")

    def _read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(self._locate(address, size), size)

    def _write(self, address: int, data: bytes) -> None:
        ctypes.memmove(self._locate(address, len(data)), data, len(data))

    def _locate(self, address: int, size: int) -> int:
        address &= _ADDRESS
        if address + size > self._size:
            self._size = self._memory.data_len(self._store)
        if not 0 <= size < 2**31 or address + size > self._size:
            raise QuickJSFatalError
        return self._base + address

    def _export(self, name: str, *args: int) -> int:
        """Call one that takes and gives 32-bit integers. wasmtime's own call is far slower."""
        if name not in self._functions:
            function = self._exports[name]
            arity = len(function.type(self._store).params)
            self._functions[name] = ctypes.byref(function._func), arity
        function, arity = self._functions[name]
        assert len(args) == arity
        slots = (ffi.wasmtime_val_raw_t * max(arity, 1))()
        for slot, value in zip(slots, args, strict=False):
            slot.i32 = value
        with enter_wasm(self._store) as trap:
            context = self._store._context()
            if error := ffi.wasmtime_func_call_unchecked(
                context, function, slots, len(slots), trap
            ):
                raise wasmtime.WasmtimeError._from_ptr(error)
        return int(slots[0].i32 & _ADDRESS)


def _signature(parameters: str, results: str) -> wasmtime.FuncType:
    def types(names: str) -> list[wasmtime.ValType]:
        return [getattr(wasmtime.ValType, name)() for name in names.split()]

    return wasmtime.FuncType(types(parameters), types(results))


def _signed(address: int) -> int:
    return ctypes.c_int32(address).value
