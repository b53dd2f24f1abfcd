"""`python -m adacn_cuda`: versions, the backends that work here, and why the others do not."""

import platform
from importlib import metadata
from pathlib import Path

import torch

from . import __version__, backends


def main() -> None:
    print(f"adacn-cuda {__version__} in {Path(__file__).parent}")
    triton = next(iter(metadata.distributions(name="triton")), None)
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"Triton {triton.version if triton else 'not installed'}"
    )
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [torch.device("cpu"), *(gpus or [torch.device("cuda")])]:
        print(
            f"\n{device}" + (f" ({torch.cuda.get_device_name(device)})" if device in gpus else "")
        )
        for name in backends.preferences(device):
            try:
                backends.LOADERS[name](device)
            except backends.Unavailable as reason:
                print(f"  {name:10} no: {reason}")
            else:
                print(f"  {name:10} works")


if __name__ == "__main__":
    main()
