"""Points torch's build helpers at the plan's toolkit and folder."""

import os

import torch
from torch.utils import cpp_extension

from .plan import TensorCorePlan


def use_toolkit(plan: TensorCorePlan, jobs: int) -> None:
    """Has them use our toolkit, whichever CUDA torch itself was built with, or none."""
    cpp_extension.CUDA_HOME = str(plan.toolkit.home)
    # The runtime is static, so the two need not match. With None here, torch would not track the kernels' headers.
    torch.version.cuda = plan.toolkit.release
    os.environ["MAX_JOBS"] = str(jobs)


def build_command(plan: TensorCorePlan) -> type[cpp_extension.BuildExtension]:
    class BuildKernels(cpp_extension.BuildExtension):
        def finalize_options(self) -> None:
            super().finalize_options()
            self.build_temp = plan.object_folder  # An editable install would use a new temporary folder each time.
            # ninja knows what is stale, flags included. Without it setuptools would go by the sources' dates alone,
            # and keep a module that was built for other targets.
            self.force = True

    return BuildKernels
