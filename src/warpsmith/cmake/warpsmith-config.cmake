# find_package(warpsmith) gives the header-only target warpsmith::warpsmith.
if(NOT TARGET warpsmith::warpsmith)
  get_filename_component(_warpsmith_root "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
  add_library(warpsmith::warpsmith INTERFACE IMPORTED)
  set_target_properties(warpsmith::warpsmith PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_warpsmith_root}/include;${_warpsmith_root}/primitives/include")
  if("cuda_std_20" IN_LIST CMAKE_CUDA_COMPILE_FEATURES)
    target_compile_features(warpsmith::warpsmith INTERFACE cuda_std_20)
  else()  # CMake knows that nvcc has it only from 3.25.2
    target_compile_options(warpsmith::warpsmith INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  endif()
  unset(_warpsmith_root)
endif()
