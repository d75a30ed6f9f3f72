"""With --size, the verdict is about a cfg that the user does not have yet."""

from dataclasses import replace

from harness.formats.bundle import beside_users_cfg, deploy_cfg_path
from harness.pipeline.deployment import Deployment
from harness.pipeline.request import Request


def at_requested_size(deployment: Deployment, request: Request) -> Deployment:
    """With -o that cfg is written beside the weights. Otherwise its name says what differs."""
    if not request.size or deployment.cfg_path != deployment.net.file:
        return deployment
    users_cfg = deployment.net.file
    if deployment.net.text == replace(request, size=None).network().text:
        return deployment
    if not request.output:
        width, height = request.size
        return replace(deployment, cfg_path=f"{users_cfg} (with width={width}, height={height})")
    bundle = beside_users_cfg(request.output, users_cfg, deployment.net.text)
    return replace(deployment, cfg_path=str(deploy_cfg_path(request.output)), bundle=bundle)
