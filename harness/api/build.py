"""`build`: make darknet ready ahead of the first check."""

from harness.api.arguments import public
from harness.engines import choice
from harness.engines.job import Description
from harness.engines.settings import settle
from harness.files import StrPath


@public
def build(
    *,
    engine: str | None = None,
    cuda: bool | None = None,
    cuda_arch: str | None = None,
    stock: bool | None = None,
    source: StrPath | None = None,
    base_image: str | None = None,
) -> Description:
    """Build darknet, or find it in the cache. A CUDA build needs no GPU.

    With `engine="opencv"`, fetch our copy of OpenCV 4 if this environment has none.

    `engine`, `cuda`, `cuda_arch`, `stock`, `source` and `base_image` are as for `check`.
    """
    options = {
        "cuda": cuda,
        "cuda_arch": cuda_arch,
        "stock": stock,
        "source": source,
        "base_image": base_image,
    }
    settings = settle({"engine": engine, **options})
    if settings.engine == "opencv":
        return choice.open_opencv(settings).about
    return choice.build(settings).about
