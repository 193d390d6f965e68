"""A platform plugin on which SGLang runs its layers in plain torch.

SGLang's own CPU platform needs kernels that its package does not hold. With this folder on the
path, plain_cpu.dist-info makes SGLang find this one.
"""

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class Platform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()


def activate():
    return "plain_cpu.Platform"
