# Runs right after PyTorch's project(). It adapts the build from outside, so that no file of the checkout is edited.

# Such a tree would force these variables of the environment into the cache, over the profile, even if they are empty.
function(_torchsmith_hide_environment)
  execute_process(COMMAND "${CMAKE_COMMAND}" -E environment OUTPUT_VARIABLE listing)
  string(REGEX MATCHALL "\n(CMAKE|USE|BUILD)_[A-Za-z0-9_]+" names "\n${listing}")
  list(TRANSFORM names STRIP)
  # CMake itself reads these from there.
  list(FILTER names EXCLUDE REGEX "^CMAKE_((PREFIX|INCLUDE|LIBRARY|PROGRAM|FRAMEWORK|APPBUNDLE)_PATH$|TLS_|POLICY_VERSION)")
  foreach(name IN LISTS names)
    if(name MATCHES "^CMAKE_" OR DEFINED CACHE{${name}})
      unset(ENV{${name}})
    endif()
  endforeach()
endfunction()
if(EXISTS "${CMAKE_SOURCE_DIR}/cmake/EnvVarForwarding.cmake")
  _torchsmith_hide_environment()
endif()

# These headers differ by configuration, and the tree would write them among its sources, where all trees share them.
function(configure_file input output)
  file(RELATIVE_PATH name "${CMAKE_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  get_filename_component(file "${output}" NAME)
  if(name STREQUAL "aten/src/ATen" AND file MATCHES "^(CUDA|HIP)?Config\\.h$" AND IS_ABSOLUTE "${output}")
    file(RELATIVE_PATH header "${CMAKE_SOURCE_DIR}/aten/src" "${output}")
    if(header MATCHES "^ATen/")
      set(output "${CMAKE_BINARY_DIR}/aten/src/${header}")
      set_property(GLOBAL APPEND PROPERTY TORCHSMITH_OWN_HEADERS "${header}")
    endif()
  endif()
  _configure_file("${input}" "${output}" ${ARGN})
endfunction()

# Debian's tree takes it from /usr/include by a fixed path, even in a cross build.
if("fp16" IN_LIST TORCHSMITH_FROM_SYSTEM)
  add_library(fp16 INTERFACE IMPORTED GLOBAL)
endif()

# A tree without its submodules still adds these three folders, which have no USE_SYSTEM option.
if(TORCHSMITH_FROM_SYSTEM)
  macro(add_subdirectory folder)
    if("${folder}" MATCHES "/third_party/googletest$" AND "googletest" IN_LIST TORCHSMITH_FROM_SYSTEM)
      _add_subdirectory("${TORCHSMITH_GOOGLETEST}" "${CMAKE_BINARY_DIR}/third_party/googletest")
    elseif("${folder}" MATCHES "/third_party/fmt$" AND "fmt" IN_LIST TORCHSMITH_FROM_SYSTEM)
      add_library(fmt-header-only INTERFACE IMPORTED GLOBAL)
      target_compile_definitions(fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
      add_library(fmt::fmt-header-only ALIAS fmt-header-only)
    elseif("${folder}" MATCHES "/third_party/foxi$" AND NOT EXISTS "${folder}/CMakeLists.txt" AND NOT BUILD_CAFFE2)
      add_library(foxi_loader INTERFACE IMPORTED GLOBAL)
    else()
      _add_subdirectory("${folder}" ${ARGN})
    endif()
  endmacro()
endif()

if(TORCHSMITH_SLIM)
  add_compile_options(-ffunction-sections -fdata-sections)
  # As upstream has it. Debian's tree would link its shared library.
  add_compile_definitions($<$<COMPILE_LANGUAGE:CXX>:FMT_HEADER_ONLY=1>)
  # Few kernels use AVX-512, and it would be a third copy of each.
  foreach(attempt 1 2 3)
    set(C_HAS_AVX512_${attempt} OFF)
    set(CXX_HAS_AVX512_${attempt} OFF)
  endforeach()
endif()

function(_torchsmith_slim_down)
  get_target_property(all torch_cpu SOURCES)
  macro(mark pattern)
    set(sources ${all})
    list(FILTER sources INCLUDE REGEX "${pattern}[.]cpp$")
    set_property(SOURCE ${sources} TARGET_DIRECTORY torch_cpu APPEND PROPERTY ${ARGN})
  endmacro()
  # These only register kernels, for tracing, vmap and functionalization. BatchRulesHelper.cpp stays.
  mark("/(TraceType_[0-9]+|RegisterFunctionalization_[0-9]+|BatchRules[A-GI-Z][A-Za-z]+|LegacyBatchingRegistrations)"
       HEADER_FILE_ONLY ON)
  if(all MATCHES "[.]AVX2[.]cpp")
    # Only an old processor runs these.
    mark("[.]DEFAULT" COMPILE_OPTIONS -Os)
  endif()
  # These are generated again for the operators that a program uses, so their speed does not count.
  set(selective "/(aten/src/ATen/Register[A-Za-z_0-9]+|VariableType_[0-9]+|ADInplaceOrViewType_[0-9]+)")
  mark("${selective}" COMPILE_OPTIONS -O0)
  mark("${selective}" SKIP_PRECOMPILE_HEADERS ON)
  list(JOIN sources "\n" lines)
  file(WRITE "${CMAKE_BINARY_DIR}/torchsmith/selective.txt" "${lines}")
endfunction()

function(_torchsmith_finish)
  if(TORCHSMITH_SLIM)
    _torchsmith_slim_down()
  endif()
  if(TORCHSMITH_COMMON_HEADER)
    target_precompile_headers(torch_cpu PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${TORCHSMITH_COMMON_HEADER}>")
  endif()

  # Debian's tree installs libraries that find each other only in the system's folders.
  foreach(library c10 c10_cuda shm torch torch_cpu torch_cuda torch_global_deps torch_python)
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND TARGET ${library})
      get_target_property(folders ${library} INSTALL_RPATH)
      if(NOT folders)
        set_target_properties(${library} PROPERTIES INSTALL_RPATH "$ORIGIN")
      endif()
    endif()
  endforeach()

  get_property(headers GLOBAL PROPERTY TORCHSMITH_OWN_HEADERS)
  foreach(header IN LISTS headers)
    get_filename_component(folder "${header}" DIRECTORY)
    install(FILES "${CMAKE_BINARY_DIR}/aten/src/${header}" DESTINATION "include/${folder}")
  endforeach()
  foreach(header IN LISTS TORCHSMITH_REGENERATED)
    get_filename_component(folder "${header}" DIRECTORY)
    install(FILES "${CMAKE_BINARY_DIR}/${header}" DESTINATION "include/${folder}")
  endforeach()

  # option() gives its description to an entry that is in the cache already.
  set(TORCHSMITH_DECLARED "")
  foreach(name IN LISTS TORCHSMITH_ASKED)
    get_property(about CACHE ${name} PROPERTY HELPSTRING)
    if(about)
      list(APPEND TORCHSMITH_DECLARED ${name})
    endif()
  endforeach()

  # The cache does not show an option that a plain set() has overruled.
  set(chosen "")
  foreach(name IN LISTS TORCHSMITH_ASKED ITEMS BLAS_INFO TORCHSMITH_DECLARED)
    string(APPEND chosen "${name}=${${name}}\n")
  endforeach()
  file(WRITE "${CMAKE_BINARY_DIR}/torchsmith/chosen.txt" "${chosen}")
endfunction()
cmake_language(DEFER CALL _torchsmith_finish)
