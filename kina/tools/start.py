"""The installed commands. This imports nothing large, so Ctrl-C is quiet from the first moment."""

import gc
import importlib
import signal


def kinac() -> int:
    return _start_short("kina.tools.kinac")


def kina_opt() -> int:
    return _start_short("kina.tools.kina_opt")


def kina_import() -> int:
    return _start("kina.tools.kina_import")


def kina_lsp() -> int:
    return _start("kina.tools.kina_lsp")


def _start_short(module_name: str) -> int:
    # Nearly all that such a run makes lives to its end. Searching that for garbage, during the
    # imports and at the exit, would take a tenth of a build.
    gc.disable()
    status = _start(module_name)
    gc.freeze()
    return status


def _start(module_name: str) -> int:
    # There is nothing to clean up yet, and an import may turn KeyboardInterrupt into another error.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    module = importlib.import_module(module_name)
    try:
        signal.signal(signal.SIGINT, handler)
        return module.main()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
