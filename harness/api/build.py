"""`build`: make darknet ready ahead of the first check."""

from dataclasses import dataclass

from harness.api.arguments import EngineOptions
from harness.api.boundary import public
from harness.engines import choice
from harness.files import StrPath


@dataclass(frozen=True)
class Build:
    """The engine that `build` made ready.

    Attributes:
        name: Where it runs: docker, native or opencv.
        fork: Which darknet it is: pjreddie or opencv.
        build: Its image, binary or version, which is enough to find the same build again.
        cuda: Whether it runs on a GPU.
        notes: Sentences for the user, such as why this engine was chosen.
    """

    name: str
    fork: str
    build: str
    cuda: bool
    notes: list[str]


@public
def build(
    *,
    engine: str | None = None,
    cuda: bool | None = None,
    cuda_arch: str | None = None,
    stock: bool | None = None,
    source: StrPath | None = None,
    base_image: str | None = None,
) -> Build:
    """Build darknet now instead of at the first check, or find it in the cache.

    Args:
        engine: auto, docker, native or opencv. With opencv, fetch our copy of OpenCV 4 if this
            environment has none.
        cuda: Build for CUDA. Building needs no GPU.
        cuda_arch: Its compute capabilities, such as "86,90". Default: this GPU's.
        stock: Keep darknet's own matrix product.
        source: Debian's tarball of darknet, or a mirror's URL, where apt cannot fetch it.
        base_image: The container image to build darknet on.

    Returns:
        The engine that is now ready.

    Raises:
        BadInput: An option is wrong.
        EngineError: Darknet could not be built.
    """
    settings = EngineOptions(engine, cuda, cuda_arch, stock, source, base_image).settings()
    ready = choice.open_opencv(settings) if settings.engine == "opencv" else choice.build(settings)
    about = ready.about
    return Build(about.name, about.fork.name, about.build, about.cuda, list(about.notes))
