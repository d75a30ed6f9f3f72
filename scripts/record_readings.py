"""Record which cfgs and names files a darknet takes, for tests/unit/test_deployed_files.py.

DARKNET_HARNESS_SHARED=FOLDER python -m scripts.record_readings PATH/TO/darknet

The darknet must be built for the CPU with AVX and -Ofast, as by CMake, and have its library.
"""

import os
import sys
from pathlib import Path

from harness.engines.external import open_external
from harness.engines.local import Local
from tests.support import real_forks
from tests.support.untidy import NAMES

if __name__ == "__main__":
    engine = open_external(Local(), sys.argv[1])
    fork = engine.about.fork
    published = real_forks.published(Path(os.environ["DARKNET_HARNESS_SHARED"]))
    nets = real_forks.with_tidy_copies(published, fork)
    nets |= real_forks.with_tidy_copies(real_forks.untidy(), fork)
    nets |= real_forks.pools()
    nets |= {f"swish to {x}": real_forks.swish_down_to(x) for x in real_forks.SWISH_INPUTS}
    rows = [(net.text, real_forks.computes(engine, net), name) for name, net in nets.items()]
    for name, data in NAMES.items():
        rows.append((data, real_forks.labels_are_ours(engine.binary, fork, data), f"names: {name}"))
    real_forks.write_record(fork, rows)
