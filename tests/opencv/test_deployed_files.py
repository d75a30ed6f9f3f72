"""What we say of OpenCV 4, against what it does with the same bytes."""

import pytest

from harness.engines.opencv import OpenCV
from harness.forks.known import OPENCV
from tests.support import real_forks
from tests.support.networks import conv, head

CONV, POOL = conv(4), "[maxpool] size=2 stride=2"
CONNECTED = "[connected] output=5 activation=linear"
YOLO = "[yolo] mask=0 num=1 classes=1 anchors=5,5"
REGION = f"{head(6)} [region] num=1 classes=1 anchors=1,1"
CROP = "[crop] crop_height=6 crop_width=4"
# Its reader's own bookkeeping, on either side of each limit.
CORNERS = [
    f"{CONV} {CONNECTED}",
    f"{CONV} {CONNECTED} batch_normalize=1",
    f"{CONV} {POOL} [route] layers=0 {CONNECTED}",
    f"{CONV} {CONNECTED} [route] layers=0 {CONV}",
    f"{CONV} {POOL} {POOL} {CONNECTED}",
    f"{CONV} {POOL} {POOL} {POOL} {CONNECTED}",
    f"{CONV} [avgpool] [scale_channels] from=0 {CONNECTED}",
    f"{CONV} [avgpool] [scale_channels] from=0 [avgpool] {CONNECTED}",
    f"{CONV} [route] layers=0,0 groups=2 group_id=1 {CONV}",
    f"{CONV} [reorg]",
    f"{CONV} {CONNECTED} [softmax] [cost]",
    f"{CONV} {CONNECTED} [cost]",
    f"{CROP} noadjust=1 {CONV}",
    f"{CROP} {CONV}",
    f"[crop] noadjust=1 {CONV}",
    f"{CONV} {POOL} [route] layers=0 {CROP} noadjust=1",
    f"{head(6, 'logistic')} {YOLO} new_coords=2",
    f"{head(6)} {YOLO} {head(6)} {YOLO}",
    f"{REGION} softmax=1 thresh=.6 nms_threshold=.9",
    f"{REGION} softmax=2",
]


def disagreements(nets):
    cases = real_forks.with_tidy_copies(nets, OPENCV)
    return real_forks.disagreements(cases, OPENCV, lambda net: real_forks.computes(OpenCV(), net))


@pytest.mark.slow
def test_untidy_cfgs():
    assert disagreements(real_forks.untidy()) == {}


@pytest.mark.slow
def test_published_cfgs(shared):
    assert disagreements(real_forks.published(shared)) == {}


def test_corners_of_its_reader():
    assert disagreements({body: real_forks.network(body, 16, 8) for body in CORNERS}) == {}
