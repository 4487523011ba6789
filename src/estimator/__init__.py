"""The memory that each rank will need, found on the CPU by running real steps on tensors without values."""

from ..integrations.torch_internals import require

require("An estimate")  # before the imports that would fail without saying why
