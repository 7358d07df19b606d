"""This module declares the calls into Windows that Python's own library lacks."""

import ctypes
import msvcrt
import sys
from ctypes import c_size_t
from ctypes.wintypes import DWORD, HANDLE, LARGE_INTEGER, LPVOID
from typing import Any

assert sys.platform == "win32"  # mypy checks the rest only for that platform.

MEM_COMMIT = 0x1000
MEM_RESERVE = 0x2000
MEM_DECOMMIT = 0x4000
MEM_RELEASE = 0x8000
PAGE_READWRITE = 4
ERROR_HANDLE_EOF = 38
FILE_BASIC_INFO = 0
RELATION_PROCESSOR_CORE = 0

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", c_size_t), ("moved", c_size_t), ("offset", ctypes.c_uint64), ("event", HANDLE))


class _BasicInfo(ctypes.Structure):
    _fields_ = (
        ("created", LARGE_INTEGER),
        ("accessed", LARGE_INTEGER),
        ("written", LARGE_INTEGER),
        ("changed", LARGE_INTEGER),
        ("attributes", DWORD),
    )


def _declare(name: str, *parameters: Any, result: Any = ctypes.c_int) -> Any:
    """Declares a function of kernel32 that returns zero when it fails, so that it raises OSError instead."""

    def check(value: Any, *call: Any) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = kernel32[name]
    function.argtypes = parameters
    function.restype = result
    function.errcheck = check
    return function


virtual_alloc = _declare("VirtualAlloc", LPVOID, c_size_t, DWORD, DWORD, result=LPVOID)
virtual_free = _declare("VirtualFree", LPVOID, c_size_t, DWORD)
_read_file = _declare("ReadFile", HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_file_information = _declare("GetFileInformationByHandleEx", HANDLE, ctypes.c_int, LPVOID, DWORD)
_processor_information = _declare("GetLogicalProcessorInformationEx", ctypes.c_int, LPVOID, LPVOID)


def read_at(file: int, buffer: memoryview, offset: int) -> int:
    target = ctypes.c_char.from_buffer(buffer)
    place = _Overlapped(offset=offset)
    count = DWORD()
    handle = msvcrt.get_osfhandle(file)
    try:
        _read_file(handle, ctypes.byref(target), buffer.nbytes, ctypes.byref(count), ctypes.byref(place))
    except OSError as error:
        if error.winerror != ERROR_HANDLE_EOF:
            raise
    return count.value


def change_time(file: int) -> int:
    info = _BasicInfo()
    _file_information(msvcrt.get_osfhandle(file), FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info))
    return int(info.changed)


def core_records() -> bytes:
    """Returns a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each physical core."""
    records = ctypes.create_string_buffer(1 << 17)  # Each record takes 48 bytes.
    size = DWORD(len(records))
    _processor_information(RELATION_PROCESSOR_CORE, records, ctypes.byref(size))
    return records.raw[: size.value]
