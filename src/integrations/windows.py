"""Windows' API for processes, which Python reaches only through a private module."""

import sys

if sys.platform == "win32":
    import _winapi

    def is_process_running(pid: int) -> bool:
        """Whether that process exists and has not ended."""
        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
            state = _winapi.WaitForSingleObject(handle, 0)
            _winapi.CloseHandle(handle)
        except OSError:
            return False
        return state == _winapi.WAIT_TIMEOUT
