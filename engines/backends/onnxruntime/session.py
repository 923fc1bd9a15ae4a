"""Imports ONNX Runtime and configures its sessions."""

import os
from typing import Any

_FATAL = 4


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_session_options() -> Any:
    """Session options under which errors are raised and not printed as well."""
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL
    return options
