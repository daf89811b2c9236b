cmake_minimum_required(VERSION 3.18)
project(sota_fast LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "This compiler has no OpenMP: the CPU kernels will use one thread.")
endif()

# One source, one module per instruction set. Modules share no symbol, so code for a newer
# processor cannot leak into the module that an older one loads.
function(add_variant name)
  pybind11_add_module(_${name} NO_EXTRAS csrc/bindings.cpp)
  target_compile_features(_${name} PRIVATE cxx_std_17)
  target_compile_definitions(_${name} PRIVATE MODULE_NAME=_${name})
  target_compile_options(_${name} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS _${name} DESTINATION sota_fast/backends)
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 -mavx2 -mfma -mf16c)
  add_variant(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()
