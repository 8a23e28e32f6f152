"""All families in one namespace, for an emitted program."""

# ruff: noqa: F403
from .arithmetic import *
from .attention import *
from .common import *
from .convolution import *
from .experts import *
from .float8 import *
from .head_loss import *
from .indexing import *
from .losses import *
from .matmuls import *
from .norms import *
from .optimizers import *
from .plugins import *
from .random import *
from .reductions import *
from .rotary import *
from .slicing import *
