"""The functions that change a module in place, as they are exported from `harness`."""

from harness.api.boundary import public
from harness.surgery import loading, modules

drop_classifier = public(modules.drop_classifier)
load_matching = public(loading.load_matching)
make_pool_adaptive = public(modules.make_pool_adaptive)
set_classes = public(modules.set_classes)
set_input_channels = public(modules.set_input_channels)
