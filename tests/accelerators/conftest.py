"""No device is needed, and none is used even if there is one."""

import os

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",  # which stand in for a TPU's chips while a program is lowered
    JAX_ENABLE_COMPILATION_CACHE="false",
    TF_CPP_MIN_LOG_LEVEL="1",  # so that the partitioner's warnings are shown
    TPU_SKIP_MDS_QUERY="1",
)
