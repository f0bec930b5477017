"""The plain project: the kernels, their launcher, and a host program that checks them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from tilewright.ascend.export import checking, folders
from tilewright.ascend.export.catalogue import Catalogue
from tilewright.ascend.export.job import Job
from tilewright.ascend.export.kernels import KernelFiles
from tilewright.ascend.export.launcher import LauncherFiles
from tilewright.ir.exports import SampleCall


def source(job: Job) -> str:
    return KernelFiles(Catalogue.of(job).job).source(standalone=True)


def export(job: Job, folder: Path, sample: SampleCall, overwrite: bool) -> Path:
    return folders.write(folder, files(Catalogue.of(job), sample), overwrite)


def files(catalogue: Catalogue, sample: SampleCall) -> dict[str, str | bytes]:
    job = catalogue.job
    kernels = KernelFiles(job)
    launcher = LauncherFiles(catalogue, kernels)
    return {
        "CMakeLists.txt": _cmake_lists(job, kernels, launcher),
        kernels.header_name: kernels.header(),
        kernels.source_name: kernels.source(),
        launcher.header_name: launcher.header(),
        launcher.source_name: launcher.source(),
        **checking.files(job, sample, launcher.header_name, _launching(job, launcher, sample)),
    }


def _cmake_lists(job: Job, kernels: KernelFiles, launcher: LauncherFiles) -> str:
    library = f"{job.name}_kernels"
    return f"""\
# With CANN's set_env.sh sourced:  cmake -B build && cmake --build build && build/check data
cmake_minimum_required(VERSION 3.16)

set(CMAKE_ASC_RUN_MODE "npu" CACHE STRING "Where the kernels run: npu, sim or cpu")
set(CMAKE_ASC_ARCHITECTURES "dav-{job.chip.architecture}" CACHE STRING "The NPU architecture")

find_package(ASC REQUIRED)

project({library} LANGUAGES ASC CXX)

set(CMAKE_CXX_STANDARD 17)
include_directories(SYSTEM $ENV{{ASCEND_HOME_PATH}}/include)

add_library({library} SHARED {kernels.source_name} {launcher.source_name})
target_compile_options({library} PRIVATE
    "$<$<COMPILE_LANGUAGE:ASC>:--npu-arch=${{CMAKE_ASC_ARCHITECTURES}};-fPIC>"
)

add_executable(check main.cpp harness.cpp)
target_link_libraries(check PRIVATE {library})

set_target_properties({library} check PROPERTIES LINKER_LANGUAGE ASC)
"""


def _launching(job: Job, launcher: LauncherFiles, sample: SampleCall) -> Iterator[str]:
    sizes = [*map(str, sample.sizes.values())]
    workspace_bytes = f"{job.name}_workspace_bytes({', '.join(sizes)})" if sizes else launcher.workspace_macro
    yield f'void* workspace = harness::Allocate("workspace", {workspace_bytes});'
    yield ""
    arguments = [*(array.name for array in job.arrays), *sizes, "workspace", "harness::Stream()"]
    yield f'harness::Check("prepare", {job.name}_prepare(workspace));'
    yield f'harness::Check("launch", {job.name}_launch({", ".join(arguments)}));'
    yield "harness::Synchronize();"
    if launcher.statuses:
        yield f"harness::ReportFault({job.name}_fault(workspace));"
