"""Records the calls that a PyTorch model makes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, override

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ttsconform.golden.foreign.call_collector import CallCollector, collect_calls
from ttsconform.golden.foreign.canonical_calls import UnsupportedCallError
from ttsconform.golden.foreign.coverage import Coverage
from ttsconform.golden.foreign.pytorch_calls import AtenTranslator
from ttsconform.golden.foreign.pytorch_flops import UNDECOMPOSED_OPS, count_aten_flops, get_op_name


@contextmanager
def record_module(model: torch.nn.Module, out: str | Path, name: str = "") -> Iterator[Coverage]:
    """Record this thread's calls inside the block, and write them as a golden into the directory `out`.

    `name` is the model name in case ids, by default the class name of `model`. The yielded coverage is
    complete when the block ends.
    """
    with collect_calls(name or type(model).__name__, Path(out)) as collector, ExitStack() as cleanup:
        mode = _RecordingMode(model, collector)
        cleanup.enter_context(register_module_forward_pre_hook(mode.enter_module))
        cleanup.enter_context(register_module_forward_hook(mode.exit_module, always_call=True))
        # The fast path of nn.Transformer is one opaque call for a whole layer.
        cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Without autograd, composite ops such as `linear` reach the dispatch mode undecomposed.
        with torch.inference_mode(), mode:
            yield collector.coverage


class _RecordingMode(TorchDispatchMode):
    """Passes each ATen call to a collector, under the path of the submodule that made it."""

    def __init__(self, model: torch.nn.Module, collector: CallCollector) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._collector = collector
        self._translator = AtenTranslator(model)
        self._module_paths = {id(module): path for path, module in model.named_modules()}
        self._path_stack = [""]

    def enter_module(self, module: torch.nn.Module, *_: object) -> None:
        self._path_stack.append(self._module_paths.get(id(module), self._path_stack[-1]))

    def exit_module(self, *_: object) -> None:
        self._path_stack.pop()

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op_name = get_op_name(func)
        arguments = _bind_arguments(func, args, kwargs)
        try:
            # Translate before the call, which may overwrite its input.
            call = self._translator.translate_call(op_name, arguments)
        except UnsupportedCallError as error:
            reason = str(error)
        else:
            output = func(*args, **kwargs)
            # Our attention output has the row axis before the head axis.
            canonical_output = output.transpose(-2, -3) if call.op == "attention" else output
            output_values = self._translator.convert_tensor(canonical_output)
            flops = count_aten_flops(func, arguments, output) or 0
            self._collector.add_call(op_name, flops, self._path_stack[-1] or call.op, call, output_values)
            return output
        if op_name not in UNDECOMPOSED_OPS:
            # A composite op, such as `einsum`, is counted and covered through its decomposition.
            with self:
                output = func.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output
        output = func(*args, **kwargs)
        self._collector.add_unsupported_call(op_name, count_aten_flops(func, arguments, output), reason)
        return output


def _bind_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of an ATen call by name, in schema order and with defaults filled in."""
    defaults = {parameter.name: parameter.default_value for parameter in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs
