cmake_minimum_required(VERSION 3.18)
project(sidelight_kernels LANGUAGES C)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(sidelight MODULE ${sources})
set_target_properties(sidelight PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden SUFFIX ".so")
# Without contraction, every CPU and the GPU round the shared arithmetic identically.
target_compile_options(sidelight PRIVATE -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_link_libraries(sidelight PRIVATE m)

install(TARGETS sidelight LIBRARY DESTINATION sdk/kernels/lib)
# CuPy compiles the CUDA kernels from source on the device.
install(DIRECTORY ./ DESTINATION sdk/kernels/lib FILES_MATCHING PATTERN "*.h" PATTERN "*.cu"
        PATTERN "testing" EXCLUDE)
