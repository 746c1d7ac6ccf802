"""With this directory on PYTHONPATH, `import tensorrt` returns the fake that runs PyTorch on a real GPU.

`__version__` identifies the fake in every report.
"""

import sys

from tests.support.fake_tensorrt import TensorRt
from tests.support.torch_execution_context import TorchEngine

module = sys.modules[__name__] = TensorRt(None, TorchEngine)
module.__version__ = "10.3.0 stand-in, measured through PyTorch"
