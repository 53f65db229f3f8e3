"""The PyTorch runner, on the CPU, CUDA, ROCm or MPS. Importing this package does not import PyTorch."""

from ttsconform.runners.protocol import Runner


def create(kind: str, index: int = 0) -> Runner:
    """Create a runner on device `index` of `kind`: cpu, cuda, rocm or mps. Raises Unavailable."""
    from ttsconform.runners.torch.runner import TorchRunner, open_device

    return TorchRunner(open_device(kind, index))
