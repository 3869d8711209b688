"""Label assignment for object detection as pure JAX functions, and the detectors it trains."""

import lazy_loader

# Names load at first use, so the command line answers without waiting for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
