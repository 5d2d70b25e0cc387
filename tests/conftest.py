import importlib
import os

from hypothesis import HealthCheck, settings

from lowbit.backends.cuda import has_driver

# Triton reads this as it is imported, which the oracles' own imports may do.
if not (has_driver() and importlib.import_module("torch").cuda.is_available()):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")
